import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from tests.models import batch, exported, op_types, size_of

QUANTIZERS = [S.quantize_dynamic, S.quantize_weights]
LOSSY = [*QUANTIZERS, S.to_float16]


def list_float_matrices(session):
    """The names of the float32 matrices."""
    weights = session.sizes().weights
    is_matrix = [len(each.tensor.shape) == 2 and each.tensor.dtype == ir.DataType.FLOAT for each in weights]
    return {each.name for each, kept in zip(weights, is_matrix, strict=True) if kept and each.name.endswith(".weight")}


def load_plain_file(tmp_path, nodes, weights, inputs="float[N, 72] x"):
    text = f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (float[N, M] y) {{ {nodes} }}'
    model = ir.from_onnx_text(text, [ir.tensor(array.astype(np.float32), name=name) for name, array in weights.items()])
    ir.save(model, tmp_path / "model.onnx")
    return nb.load(tmp_path / "model.onnx")


def at_eight_bits(definition):
    return definition(bits=8) if definition is S.quantize_weights else definition()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("surgery", "allowed"),
    [
        (S.quantize_dynamic(exclude=[]), 0.02),
        (S.quantize_dynamic(per_channel=False, reduce_range=False, blockwise="*"), 0.01),
        (S.quantize_dynamic(per_channel=False, exclude=[]), 0.03),
        (S.quantize_weights(bits=8), 0.01),
        (S.quantize_weights(bits=8, block_size=32), 0.01),
        (S.quantize_weights(bits=4, block_size=16), 0.15),
        (S.quantize_weights(bits=4, block_size=128, int8_compute=False), 0.15),
    ],
    ids=lambda each: str(getattr(each, "recipe_step", each)),
)
def test_a_tied_weight_of_odd_size_is_stored_once_and_both_readers_are_right(surgery, allowed, tmp_path):
    table, bias = np.random.default_rng(0).normal(size=(51, 72)), np.arange(51)
    nodes = "rows = Gather(table, ids)  y = Gemm<transB = 1>(rows, table, bias)"
    session = load_plain_file(tmp_path, nodes, {"table": table, "bias": bias}, "int64[N] ids")
    assert session.apply(surgery).matched == 2
    ids = np.arange(51)
    assert 0 < relative_error(session.run(ids=ids)["y"] - bias, table @ table.T) < allowed
    assert sum(weight.tensor.dtype.is_integer() and weight.nbytes > 1500 for weight in session.sizes().weights) == 1


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
@pytest.mark.parametrize("surgery", [S.quantize_dynamic(), S.quantize_weights(bits=8)], ids=lambda each: each.name)
def test_no_large_matrix_stays_behind_and_the_result_survives_a_save(name, surgery, tmp_path):
    model, session = exported(name)
    full = size_of(session.save(tmp_path / "full"))
    session.apply(surgery)
    assert all(
        model.get_parameter(weight).numel() <= 1024 or "embed_positions" in weight
        for weight in list_float_matrices(session)
    )
    assert not session.sizes().duplicates
    loaded = nb.load(session.save(tmp_path / "small"))
    assert size_of(tmp_path / "small") < full + 150_000
    parity = loaded.parity(reference=model, max_new_tokens=4)
    assert parity.finding == "within budget"
    assert 0 < parity.kl < 0.005


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt"])
@pytest.mark.parametrize("definition", LOSSY, ids=lambda each: each.name)
def test_it_works_after_fusions_and_a_fast_cache(name, definition):
    _, session = exported(name)
    for fusion in (S.pack_qkv, S.fuse_linear, S.pad_vocab):
        session.apply(fusion())
    session.optimize()
    session.apply(at_eight_bits(definition))
    assert not [weight for weight in list_float_matrices(session) if "proj" in weight or "fc" in weight]
    assert 0 < session.parity(max_new_tokens=4).kl < 0.01


def test_dynamic_weights_cannot_saturate_without_vnni():
    _, session = exported("gpt2")
    session.apply(S.quantize_dynamic())
    peaks = [np.abs(each.tensor.numpy()).max() for each in session.sizes().weights if each.name.endswith("_int8")]
    assert 2 * 255 * int(max(peaks)) <= np.iinfo(np.int16).max
    assert "MatMulInteger" in op_types(session)


@pytest.mark.parametrize("definition", LOSSY, ids=lambda each: each.name)
def test_an_excluded_gemm_is_really_excluded(definition):
    _, session = exported("gpt2")
    step = session.apply(definition(exclude=["transformer.h.1.attn.c_proj", "*.h.[02].mlp"]))
    expected = {f"transformer.h.{block}.mlp.{layer}" for block in (0, 2) for layer in ("c_fc", "c_proj")}
    assert list_float_matrices(session) == {f"{module}.weight" for module in {*expected, "transformer.h.1.attn.c_proj"}}
    assert expected < {skip.module for skip in step.skipped if skip.reason == "it is excluded"}


@pytest.mark.parametrize("definition", LOSSY, ids=lambda each: each.name)
@pytest.mark.parametrize(
    ("path", "advice"), [("lm_haed", "Did you mean 'lm_head'"), ("c_fc", r"'\*.c_fc'"), ("*.nope", "matches no")]
)
def test_an_exclusion_that_matches_nothing_is_an_error(definition, path, advice):
    _, session = exported("gpt2")
    with pytest.raises(nb.Error, match=advice):
        session.preview(definition(exclude=["lm_head", path]))


@pytest.mark.parametrize("definition", QUANTIZERS, ids=lambda each: each.name)
def test_an_embedding_follows_the_logits_that_it_is_tied_to(definition):
    _, session = exported("gpt2")
    step = session.apply(definition(exclude="lm_head"))
    assert [each.name for each in session.sizes().weights if "wte" in each.name] == ["transformer.wte.weight"]
    assert "shares its weight with lm_head" in str(step)


@pytest.mark.parametrize("definition", LOSSY, ids=lambda each: each.name)
def test_every_node_keeps_its_module(definition):
    _, session = exported("llama")
    before = {module_of(node) for node in session.bundle["decoder"].graph}
    session.apply(definition())
    assert {module_of(node) for node in session.bundle["decoder"].graph} == before


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("definition", QUANTIZERS, ids=lambda each: each.name)
def test_it_combines_with_float16_in_either_order(definition, order):
    _, session = exported("llama")
    expected = session.run(**batch(2, 5))["logits"]
    for each in (S.to_float16, definition)[::order]:
        assert session.apply(at_eight_bits(each)).matched
    assert relative_error(session.run(**batch(2, 5))["logits"], expected) < 0.1


@pytest.mark.parametrize("definition", LOSSY, ids=lambda each: each.name)
def test_it_reaches_into_the_branch_of_a_merged_decoder(definition):
    _, session = exported("t5", layout="merged")
    session.apply(definition())
    assert not [weight for weight in list_float_matrices(session) if "EncDec" in weight]
    assert session.parity(max_new_tokens=3).ok


def test_excluding_a_module_that_was_packed_offers_the_one_around_it():
    _, session = exported("llama")
    session.apply(S.pack_qkv())
    with pytest.raises(nb.Error, match=r"around it, 'model\.layers\.0\.self_attn'"):
        session.preview(S.quantize_dynamic(exclude="model.layers.0.self_attn.k_proj"))


def test_a_gemm_that_no_kernel_fits_says_so(tmp_path):
    session = load_plain_file(tmp_path, "y = Gemm<alpha = 2.0>(x, w)", {"w": np.ones((72, 8))})
    assert "scales or transposes" in session.preview(S.quantize_dynamic()).skipped[0].reason


def test_they_need_no_torch_and_leave_the_logger_alone(tmp_path):
    folder = exported("gpt2")[1].save(tmp_path)
    code = f"""
import logging, sys
import nbtools as nb
from nbtools import surgery as S
session = nb.load({str(folder)!r})
assert all(session.preview(each).matched for each in (S.quantize_dynamic(exclude=[]), S.quantize_weights()))
assert not {{"torch", "transformers"}} & sys.modules.keys()
# These calibrate on text, and so load the model's tokenizer.
assert all(session.preview(each()).matched for each in (S.quantize_dynamic, S.to_float16)) and not logging.root.handlers
"""
    subprocess.run([sys.executable, "-c", code], check=True)
