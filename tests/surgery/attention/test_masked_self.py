"""The CUDA-only form, run by a reference implementation of its operator's specification. No GPU is involved."""

from importlib.metadata import version

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import nbtools as nb
from nbtools import surgery as S
from nbtools.runtime import engine
from nbtools.runtime.runner import Runner
from tests.models import batch
from tests.surgery.attention.cases import assert_generates_the_same, nodes_of, opened

OPERATOR = "DecoderMaskedSelfAttention"


class DecoderMaskedSelfAttention(OpRun):
    op_domain = "com.microsoft"

    def _run(self, x, weights, bias, mask, past, attention_bias, length, beams, table, num_heads, scale, **_):
        (rows, tokens, _), at, beams = x.shape, length.item(), beams.item()
        _, _, _, capacity, size = past.shape
        assert (tokens, mask, table.shape) == (1, None, (rows // beams, beams, capacity))
        query, key, value = (x[:, 0] @ weights + bias).reshape(rows, 3, num_heads, size).swapaxes(0, 1)
        present = past.copy()
        # The keys lie as (rows, heads, head size / x, capacity, x), where x numbers fill 16 bytes.
        keys, values = present[0].reshape(rows, num_heads, size // 4, capacity, 4), present[1]
        keys[:, :, :, at], values[:, :, at] = key.reshape(rows, num_heads, -1, 4), value
        result = np.empty_like(query)
        for row in range(rows):
            prompt, beam = divmod(row, beams)
            sources = [*(prompt * beams + table[prompt, beam, :at]), row]
            seen = np.stack(
                [keys[source, :, :, place].reshape(num_heads, size) for place, source in enumerate(sources)]
            )
            scores = np.einsum("hd,thd->ht", query[row], seen) * scale + attention_bias[prompt, :, 0]
            shares = np.exp(scores - scores.max(axis=1, keepdims=True))
            mixed = np.einsum("ht,thd->hd", shares, values[sources, :, range(at + 1)])
            result[row] = mixed / shares.sum(axis=1, keepdims=True)
        return result.reshape(rows, 1, -1), present


class BySpecification:
    """Stands in for the runner of a graph that has the operator."""

    def __init__(self, model):
        self._evaluator = ReferenceEvaluator(ir.to_proto(model), new_ops=[DecoderMaskedSelfAttention])

    def bind(self, fixed):
        return {name: value.numpy() for name, value in fixed.items()}

    def run(self, feeds, binding, is_step=False):
        names = self._evaluator.output_names
        results = dict(zip(names, self._evaluator.run(None, {**feeds, **binding}), strict=True))
        for name in binding.keys() & results.keys():
            binding[name][...] = results.pop(name)
        return results


@pytest.mark.parametrize("name", ["gpt2", "opt", "t5"])
def test_by_its_specification_it_generates_as_pytorch_does(name, monkeypatch, tmp_path):
    def runner(model, runtime_options, part):
        return BySpecification(model) if part == "decoder" else Runner(model, runtime_options, part)

    model, session = opened(name, S.indirect_cache(OPERATOR))
    monkeypatch.setattr(engine, "Runner", runner)
    loaded = nb.load(session.save(tmp_path))
    assert len(nodes_of(loaded, OPERATOR)) == 3
    assert_generates_the_same(model, loaded)
    assert loaded.parity(reference=model, max_new_tokens=3).finding == "rounding"


@pytest.mark.skipif(version("onnxruntime") < "1.31", reason="an older ONNX Runtime refuses the graph for its version")
def test_it_can_be_previewed_and_running_it_says_why_not():
    _, session = opened("gpt2")
    step = session.apply(S.indirect_cache(OPERATOR))
    assert OPERATOR in str(step.diff)
    assert "never been run on a GPU" in " ".join(S.indirect_cache.__doc__.split())
    with pytest.raises(nb.Error, match=f"no CPU kernel for the {OPERATOR} .* viewed and saved"):
        session.generate(**batch(1, 3), max_new_tokens=3)


def test_a_rotary_embedding_is_refused():
    with pytest.raises(nb.Error, match=r"model\.layers\.0\.self_attn .* rotary"):
        opened("llama", S.indirect_cache(OPERATOR))
