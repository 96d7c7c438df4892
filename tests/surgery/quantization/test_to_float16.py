import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from tests.models import FORWARD, batch, exported
from tests.surgery.quantization.test_quantizers import load_plain_file, relative_error

H = "translate English to German: The house is wonderful."


def in_true_float16(session, **feeds):
    """ONNX Runtime's CPU kernels may compute in float32, and NumPy's do not."""
    (model,) = session.bundle.values()
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(ir.to_proto(model)).run(None, feeds)[0]


@pytest.fixture
def swelling(tmp_path):
    """Its residual stream reaches about 3e5 over two blocks, and a norm brings it down again."""
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[N, 32] x) => (float[N, 32] y) {
        ["/first/MatMul"] a = MatMul(x, small)
        ["/wo/MatMul"] b = MatMul(a, large)
        ["/block/Add"] c = Add(a, b)
        ["/next/Add"] d = Add(c, a)
        ["/norm/LayerNormalization"] e = LayerNormalization(d, scale)
        ["/last/MatMul"] y = MatMul(e, small)
    }"""
    small = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    weights = {"small": small, "large": small.T * 4000, "scale": np.ones(32, np.float32)}
    ir.save(ir.from_onnx_text(text, [ir.tensor(v, name=k) for k, v in weights.items()]), tmp_path / "model.onnx")
    return nb.load(tmp_path / "model.onnx")


def test_what_would_overflow_is_named_and_kept_with_all_that_carries_it(swelling):
    x = np.random.default_rng(1).uniform(0.1, 1, (3, 32)).astype(np.float32)
    expected = swelling.run(x=x)["y"]
    step = swelling.apply(S.to_float16())
    assert [skip.module for skip in step.skipped] == ["wo", "block", "next", "norm"]
    assert "would overflow: wo, block, next, norm" in str(step)
    np.testing.assert_allclose(in_true_float16(swelling, x=x), expected, atol=0.03)
    swelling.undo()
    step = swelling.apply(S.to_float16(overflow="convert", exclude="wo"))
    assert "converted anyway" in str(step)
    assert not np.isfinite(in_true_float16(swelling, x=x)).all()


def test_the_sums_and_scales_of_an_integer_product_stay_in_float32(swelling):
    x = np.random.default_rng(1).uniform(0.1, 1, (3, 32)).astype(np.float32) * 1e-3
    swelling.apply(S.quantize_dynamic())
    expected = swelling.run(x=x)["y"]
    assert not swelling.apply(S.to_float16(samples={"x": x.tolist()})).notes
    np.testing.assert_allclose(in_true_float16(swelling, x=x), expected, atol=0.03 * np.abs(expected).max())


def test_the_samples_decide(swelling):
    assert not swelling.preview(S.to_float16(samples={"x": [[1e-3] * 32]})).skipped
    assert "not measured" in str(swelling.preview(S.to_float16(overflow="unchecked")))
    with pytest.raises(nb.Error, match="takes no text"):
        swelling.preview(S.to_float16(samples=["Hello"]))


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("llama", {"opset": 18}), ("t5", {}), ("whisper", {})])
def test_it_halves_the_size_of_the_weights_and_gives_a_valid_graph(name, options):
    _, session = exported(name, **options)
    full = session.sizes().total_bytes
    step = session.apply(S.to_float16())
    assert not step.notes
    assert session.sizes().total_bytes < 0.51 * full
    for model in session.bundle.values():
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert 0 < session.parity(max_new_tokens=4).kl < 1e-4


@pytest.mark.parametrize("name", FORWARD)
def test_it_measures_a_model_that_does_not_generate(name):
    _, session = exported(name)
    assert session.apply(S.to_float16()).matched
    assert session.parity().finding == "within budget"


def test_rotary_angles_are_made_in_float32_and_masks_stay_finite():
    _, session = exported("llama")
    session.apply(S.to_float16())
    graph = session.bundle["decoder"].graph
    assert {node.inputs[0].dtype for node in graph if node.op_type in ("Sin", "Cos")} == {ir.DataType.FLOAT}
    assert all(np.isfinite(value.const_value.numpy()).all() for value in graph.initializers.values())
    assert np.isfinite(session.run(**batch(3, 5, padded=True))["logits"]).all()


def test_the_block_list_takes_operators_and_refuses_a_misspelt_one():
    _, session = exported("gpt2")
    step = session.preview(S.to_float16(op_block_list=["LayerNormalization"]))
    norms = [node for node in step.after["decoder"].graph if node.op_type == "LayerNormalization"]
    assert {value.dtype for node in norms for value in node.inputs} == {ir.DataType.FLOAT}
    assert {skip.module for skip in step.skipped} == set(map(module_of, norms))
    assert "have no Softmax" in str(session.preview(S.to_float16(op_block_list="Softmax")))
    with pytest.raises(nb.Error, match="Did you mean 'LayerNormalization'"):
        session.preview(S.to_float16(op_block_list=["LayerNormalisation"]))


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_caches_can_be_float16_too(name):
    _, session = exported(name)
    session.optimize()
    session.apply(S.to_float16(caches=True))
    for part, model in session.bundle.items():
        ports = [value for value in (*model.graph.inputs, *model.graph.outputs) if value.dtype.is_floating_point()]
        for value in ports:
            assert (value.dtype == ir.DataType.FLOAT16) == (session.bundle.ports[part][value.name].layer is not None)
    assert session.parity(max_new_tokens=4).kl < 1e-4


@pytest.mark.hub
@pytest.mark.parametrize(("name", "overflows"), [("google/flan-t5-small", True), ("google-t5/t5-small", False)])
def test_flan_t5_is_flagged_and_t5_is_not(name, overflows):
    session = nb.export(name)
    expected = session.generate(H).sequences
    step = session.apply(S.to_float16())
    assert ("overflow" in str(step)) == bool(step.skipped) == overflows
    if overflows:
        kept = {skip.module for skip in step.skipped}
        assert {"encoder.block.7.layer.1.DenseReluDense.wo", "encoder.final_layer_norm"} < kept
    np.testing.assert_array_equal(session.generate(H).sequences, expected)


@pytest.mark.parametrize("overflow", ["keep", "convert"])
def test_the_huge_divisors_of_compact_scales_stay_in_float32_and_draw_no_warning(tmp_path, overflow):
    rng = np.random.default_rng(0)
    session = load_plain_file(tmp_path, "y = MatMul(x, w)", {"w": rng.normal(0, 0.01, (72, 16))})
    x = rng.normal(size=(4, 72)).astype(np.float32)
    expected = session.run(x=x)["y"]
    session.apply(S.quantize_weights())
    step = session.apply(S.to_float16(overflow=overflow))
    assert step.matched
    assert not step.notes
    assert relative_error(session.run(x=x)["y"], expected) < 0.02
