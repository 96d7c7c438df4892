"""With no arguments, each lossy surgery stays within the default budget, and says what it spared."""

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.checkpoints import real_session
from tests.models import exported, op_types

QUANTIZERS = S.quantize_dynamic, S.quantize_weights
NODES = "[calm] a = MatMul(x, first)  scaled = Mul(a, gain)  [spiked] y = MatMul(scaled, second)"


def open_file(folder, gain=300.0, inputs="float[N, 64] x", nodes=NODES):
    """Two layers. One channel of the second's input is `gain` times the others, and that layer ignores it."""
    first, second = np.random.default_rng(0).normal(size=(2, 64, 64))
    second[0] = 0
    arrays = {"first": first, "second": second, "gain": np.array([gain] + [1] * 63)}
    text = f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (float[N, 64] y) {{ {nodes} }}'
    weights = [ir.tensor(array.astype(np.float32), name=name) for name, array in arrays.items() if name in nodes]
    ir.save(ir.from_onnx_text(text, weights), folder / "model.onnx")
    return nb.load(folder / "model.onnx")


def list_products(session):
    return [each for each in op_types(session) if each.startswith("MatMul")]


def measure_error(session, surgery):
    x = np.random.default_rng(1).normal(size=(32, 64))
    expected = session.run(x=x)["y"]
    actual = nb.Session(session.preview(surgery).after).run(x=x)["y"]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.quick
def test_the_layer_with_an_outlier_becomes_blockwise_and_the_step_says_so(tmp_path):
    s = open_file(tmp_path)
    assert measure_error(s, S.quantize_dynamic()) < 0.5 * measure_error(s, S.quantize_dynamic(exclude=[]))
    step = s.apply(S.quantize_dynamic())
    assert list_products(s) == ["MatMulInteger", "MatMulNBits"]
    assert "1 of 2 layers, in spiked" in step.notes[0]
    assert s.recipe.steps[0].parameters == {}


@pytest.mark.parametrize(
    ("given", "products"),
    [
        ({"exclude": []}, ["MatMulInteger", "MatMulInteger"]),
        ({"blockwise": []}, ["MatMulInteger", "MatMulInteger"]),
        ({"exclude": "calm"}, ["MatMul", "MatMulInteger"]),
        ({"blockwise": "calm"}, ["MatMulNBits", "MatMulInteger"]),
    ],
)
def test_named_layers_are_all_that_is_spared(given, products, tmp_path):
    s = open_file(tmp_path)
    assert "Blockwise" not in str(s.apply(S.quantize_dynamic(**given)))
    assert list_products(s) == products


def test_the_user_s_data_decides(tmp_path):
    s = open_file(tmp_path, nodes="[only] y = MatMul(x, second)")
    assert "No layer was spared" in s.preview(S.quantize_dynamic()).notes[0]
    x = np.random.default_rng(0).normal(size=(8, 64))
    x[:, 0] = 1e5
    assert "on 8 examples: 1 of 1 layer" in s.preview(S.quantize_dynamic(calibration=[{"x": x}])).notes[0]
    with pytest.raises(nb.Error, match="Pass only one"):
        s.preview(S.quantize_dynamic(exclude=[], calibration=[{"x": x}]))
    s = open_file(tmp_path)
    assert not s.preview(S.to_float16()).skipped
    assert "would overflow" in s.preview(S.to_float16(calibration=[{"x": x}])).notes[0]


def test_a_file_that_dummy_inputs_cannot_run_gets_the_safe_format_everywhere(tmp_path):
    s = open_file(
        tmp_path,
        inputs="float[A, B] flat",
        nodes=f"to = Constant<value_ints = [-1, 64]>()  x = Reshape(flat, to)  {NODES}",
    )
    step = s.apply(S.quantize_dynamic())
    assert list_products(s) == ["MatMulNBits", "MatMulNBits"]
    assert "could not be measured: calm, spiked" in step.notes[0] and "calibration=" in step.notes[0]


def test_the_layer_that_writes_the_logits_is_blockwise_and_stays_tied():
    _, s = exported("gpt2")
    step = s.apply(S.quantize_dynamic())
    assert step.notes[0].endswith("logits magnify any error: lm_head.")
    assert (op_types(s).count("MatMulNBits"), op_types(s).count("GatherBlockQuantized")) == (1, 1)
    assert len([each for each in s.sizes().weights if "wte" in each.name and each.nbytes >= 256 * 32]) == 1


def test_a_repair_keeps_what_the_step_had_spared(tmp_path):
    s = open_file(tmp_path)
    step = s.preview(S.quantize_dynamic())
    kept = step.blame().repair(max_kl=1)
    assert kept.parameters == {"blockwise": ["spiked"]}
    assert not nb.diff(s.preview(kept).after, step.after)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "definition"),
    [
        *(("distilbert/distilgpt2", each) for each in QUANTIZERS),
        *(("sentence-transformers/all-MiniLM-L6-v2", each) for each in (*QUANTIZERS, S.to_float16)),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_real_models_stay_within_the_budget_and_shrink(name, definition):
    s = real_session(name)
    before = s.sizes().total_bytes
    s.apply(definition())
    assert s.sizes().total_bytes < (0.51 if definition is S.to_float16 else 0.4) * before
    assert s.parity().finding == "within budget"
