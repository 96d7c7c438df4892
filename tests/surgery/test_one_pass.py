"""`remove_padding`, `pooled_token_only` and `separate_norms`, and what may follow them."""

from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.analysis.packing import find_positions
from nbtools.graph.provenance import module_of
from nbtools.runtime.memory import peak_bytes
from nbtools.session.workspace import Workspace
from tests.forward import inputs_for, outputs_of
from tests.models import altered, assert_close, exported, op_types
from tests.targets import consumers

MASKS = {
    "right": ["1111111", "1111000", "1000000"],
    "left": ["0011111", "1111111", "0000001"],
    "holes": ["1101011", "1000001", "1110110"],
    "empty row": ["1110000", "0000000", "1111100"],
    "only padding": ["000"],
    "one row": ["1111100"],
    "none": ["11111", "11111"],
    "one token": ["1"],
}
SENTENCES = "sentence-transformers"
_SMALL = {"vocab_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32, "pad_token_id": 0}
_CLASSIFIERS = {
    "gpt2": {"initializer_range": 0.2},
    "modernbert": {"intermediate_size": 48, "local_attention": 4, "classifier_pooling": "cls"},
}


@cache
def _optimize(name):
    if name in _CLASSIFIERS:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **_SMALL, **_CLASSIFIERS[name])
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
        session = nb.export(model)
    else:
        model, session = exported(name)
    return model, session.optimize()


def optimized(name):
    """The model, and a new session that starts after `optimize()`."""
    model, steps = _optimize(name)
    return model, nb.Session(steps[-1].after, Workspace(steps[-1].after, model))


def padded_batch(kind, name="bert"):
    mask = np.array([list(map(int, row)) for row in MASKS[kind]])
    ids = np.random.default_rng(mask.size).integers(3, 250, mask.shape) * mask
    types = {} if name in _CLASSIFIERS else {"token_type_ids": ids % 2}
    return {"input_ids": ids, "attention_mask": mask, **types}


def run_pytorch(model, inputs):
    return outputs_of(model, {name: torch.tensor(array) for name, array in inputs.items()})


def run_file(bundle, inputs):
    """Plain ONNX Runtime, which also takes the rows of only padding that `run` refuses."""
    runtime = onnxruntime.InferenceSession(ir.to_proto(bundle["model"]).SerializeToString())
    return dict(zip((each.name for each in runtime.get_outputs()), runtime.run(None, inputs), strict=True))


def assert_right_with_zeros_at_padding(actual, expected, mask):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_close(actual[name], array * mask[..., None] if array.ndim == 3 else array)
        assert array.ndim < 3 or not actual[name][mask == 0].any()


@pytest.mark.quick(name=["bert"])
@pytest.mark.parametrize("name", ["bert", SENTENCES, *_CLASSIFIERS])
def test_any_mask_gives_what_the_export_gave_and_pytorchs_result(name):
    model, steps = _optimize(name)
    assert steps[-1].surgery.name == "remove_padding"
    for kind in MASKS:
        inputs = padded_batch(kind, name)
        actual, mask = run_file(steps[-1].after, inputs), inputs["attention_mask"]
        assert_right_with_zeros_at_padding(actual, run_file(steps[0].before, inputs), mask)
        # A pooled token that sees no key gets other numbers from each attention kernel.
        if mask.any(axis=1).all() and (name, kind) != ("modernbert", "left"):
            assert_right_with_zeros_at_padding(actual, run_pytorch(model, inputs), mask)


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        (SENTENCES, "right", 12),
        (SENTENCES, "left", 13),
        (SENTENCES, "empty row", 15),
        ("gpt2", "left", 13),
        ("bert", "holes", 12),
        # Its pooler reads the first position, which is padding here.
        ("bert", "left", 21),
    ],
)
def test_the_linear_layers_get_only_the_tokens_that_a_result_needs(name, kind, count):
    _, session = optimized(name)
    product = next(node for node in session.bundle["model"].graph if node.op_type in ("MatMul", "Gemm"))
    session.apply(S.expose(product.outputs[0].name))
    assert run_file(session.bundle, padded_batch(kind, name))[product.outputs[0].name].shape[-2] == count


def test_the_step_and_the_history_name_each_output_that_now_holds_zeros():
    _, steps = _optimize(SENTENCES)
    assert "padded positions of token_embeddings now hold zeros" in steps[-1].notes[0]
    assert steps[-1].notes[0] in " ".join(str(steps).split())
    assert not _optimize("gpt2")[1][-1].notes


HEADS = {
    "unmasked mean": (lambda op, x: op("ReduceMean", x, [1]), "head depends on"),
    "last position": (lambda op, x: op("Slice", x, [-1], [2**62], [1]), "head depends on"),
    "convolution": (
        lambda op, x: op("Conv", op("Transpose", x, perm=[0, 2, 1]), np.eye(32, 3, dtype="f")[None], pads=[1, 1]),
        "head depends on",
    ),
    "span logits": (lambda op, x: op("MatMul", x, np.eye(32, dtype="f")[0]), "one number for each position"),
    "best position": (lambda op, x: op("ArgMax", x, axis=1), "may depend on the input"),
}


@pytest.mark.parametrize(("build_head", "reason"), HEADS.values(), ids=HEADS)
def test_a_model_that_reads_its_padding_is_left_alone(build_head, reason):
    @S.define(promise="interface")
    def add_head(draft):
        head = build_head(draft.builder.op, draft.graph.outputs[0])
        head.name = "head"
        draft.graph.outputs.append(head)

    _, session = exported("bert")
    session.apply(add_head())
    step = session.preview(S.remove_padding())
    assert (step.matched, bool(step.diff)) == (0, False)
    assert reason in step.skipped[0].reason


def test_parity_compares_the_real_tokens_and_locates_a_fault_among_them():
    model, session = optimized("bert")
    inputs = padded_batch("right")
    parity = session.parity(inputs)
    assert (parity.finding, parity.exhibit.harm < 1e-6) == ("rounding", True)
    path = "encoder.layer.1.intermediate.dense"
    broken = session.parity(inputs, reference=altered(model, f"{path}.weight", lambda weight: weight * 1.2))
    assert broken.locate().module == path


def test_inspect_labels_the_packed_tokens_and_compares_them_with_the_padded_ones():
    _, steps = _optimize("bert")
    assert steps[-1].locate(padded_batch("right")) is None
    _, session = exported("bert")
    session.optimize()
    name = "encoder.layer.1.output.dense.weight"

    @S.define
    def scale(draft):
        draft.set_weight(name, draft.weight(name) * 1.2)

    assert session.preview(scale()).locate(padded_batch("right")).module == "encoder.layer.1.output.dense"
    graph = session.bundle["model"].graph
    values = session.inspect(padded_batch("right"))
    assert values[find_positions(graph).name].tolist() == [[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 14]]
    assert values[graph.initializers[name].consumers()[0].outputs[0].name].shape == (1, 12, 32)


@pytest.mark.parametrize(
    "surgery",
    [
        *(S.quantize_weights(), S.quantize_dynamic(), S.to_float16(), S.quantize_static([padded_batch("right")] * 4)),
        *(S.simplify(), S.fuse_linear(), S.fuse_norms(), S.pack_qkv(), S.multi_head_attention()),
    ],
    ids=lambda surgery: surgery.name,
)
def test_a_later_surgery_works_and_then_so_does_fix_shapes(surgery):
    model, session = optimized(SENTENCES)
    inputs = padded_batch("holes")
    expected = run_pytorch(model, inputs)["sentence_embedding"]
    assert session.apply(surgery).matched or surgery.name == "simplify"
    packed = session.run(**inputs)["sentence_embedding"]
    step = session.apply(S.fix_shapes(3, 7))
    assert "padding is computed again" in step.notes[0]
    assert "NonZero" not in op_types(session)
    assert all(
        value.shape.is_static() for node in session.bundle["model"].graph for value in node.outputs if value.uses()
    )
    for actual in (packed, session.run(**inputs)["sentence_embedding"]):
        if surgery.promise == "lossy":
            assert (actual * expected).sum(axis=1).min() > 0.99
        else:
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "module"), [("bert", "encoder.layer.1"), ("gpt2", "transformer.h.1.mlp"), ("modernbert", "model.layers.1")]
)
def test_expose_and_extract_give_a_module_in_pytorchs_shape(name, module):
    model, session = optimized(name)
    # It writes the number of tokens into reshapes of its own.
    session.apply(S.fuse_linear())
    inputs, seen = padded_batch("none", name), []
    with model.get_submodule(module).register_forward_hook(lambda *call: seen.append(call[-1])):
        run_pytorch(model, inputs)
    assert session.preview(S.extract(module)).after["model"].graph.outputs[0].shape[1] == "sequence_length"
    assert "All tokens are computed again" in session.apply(S.expose(module)).notes[0]
    assert_close(session.run(**inputs)[module], seen[0].numpy())


def test_the_memory_estimate_counts_the_packed_tokens():
    _, steps = _optimize("bert")
    shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (4096, 2))
    before, after = (peak_bytes(each["model"].graph, shapes) for each in (steps[-1].before, steps[-1].after))
    assert after >= before > 0


def test_a_classifier_finishes_its_last_block_for_one_token_and_a_fault_there_is_located():
    model, session = optimized("vit")
    inputs = inputs_for("vit", 3, 1)
    assert_close(session.run(**inputs)["logits"], outputs_of(model, inputs)["logits"])
    products = [node for node in session.bundle["model"].graph if node.op_type == "MatMul"]
    assert [node.outputs[0].shape[1] == 1 for node in products] == [False] * (len(products) - 3) + [True] * 3
    path = module_of(products[-1])
    assert session.parity(reference=altered(model, f"{path}.weight", lambda w: w * 1.2)).locate().module == path


def test_onnx_runtime_leaves_the_separated_norms_unfused(tmp_path):
    def count_kernels(bundle):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
        onnxruntime.InferenceSession(ir.to_proto(bundle["model"]).SerializeToString(), options)
        return Counter(node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node)

    _, steps = _optimize("bert")
    assert count_kernels(steps[0].before)["SkipLayerNormalization"] == 6
    assert count_kernels(steps[-1].after)["SkipLayerNormalization"] == 0


@pytest.mark.hub
def test_the_oldest_runtime_computes_the_saved_file_right(tmp_path):
    model, session = optimized(SENTENCES)
    inputs = padded_batch("holes")
    np.savez(session.save(tmp_path) / "inputs.npz", **inputs)
    program = (
        "import numpy, onnxruntime; runtime = onnxruntime.InferenceSession('model.onnx'); "
        "numpy.savez('outputs.npz', *runtime.run(None, dict(numpy.load('inputs.npz'))))"
    )
    consumers.output_of(consumers.start_python(program, tmp_path, consumers.OLDEST_RUNTIME))
    actual = dict(
        zip(("token_embeddings", "sentence_embedding"), np.load(tmp_path / "outputs.npz").values(), strict=True)
    )
    assert_right_with_zeros_at_padding(actual, run_pytorch(model, inputs), inputs["attention_mask"])
    assert session.lowest_runtime == "1.23"
