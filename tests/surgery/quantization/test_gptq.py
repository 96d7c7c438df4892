import numpy as np
import onnxruntime as ort
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from nbtools.surgery.quantization import covariances
from tests.models import batch, exported, op_types
from tests.surgery.quantization.test_quantize_static import write_file
from tests.surgery.quantization.test_quantizers import load_plain_file, relative_error

RNG = np.random.default_rng(0)
MIXING = RNG.normal(size=(72, 72)) * np.geomspace(1, 0.01, 72)[:, None]
WEIGHTS = {"a": RNG.normal(size=(72, 72)), "b": RNG.normal(size=(72, 37))}
NODES = "h = MatMul(x, a)  y = MatMul(h, b)"


def draw(seed, rows=64):
    """Correlated inputs, whose rounding errors can make up for each other."""
    return {"x": (np.random.default_rng(seed).normal(size=(rows, 72)) @ MIXING).astype(np.float32)}


DATA = [draw(seed) for seed in range(1, 11)]


def measure(session, surgery):
    expected = session.run(**draw(0))["y"]
    session.apply(surgery)
    error = relative_error(session.run(**draw(0))["y"], expected)
    session.undo()
    return error


def list_arrays(step):
    graphs = (model.graph for model in step.after.values())
    return [value.const_value.numpy().tobytes() for graph in graphs for value in graph.initializers.values()]


@pytest.mark.quick
@pytest.mark.parametrize(
    "settings",
    [{"bits": 4}, {"bits": 4, "block_size": 128}, {"bits": 4, "block_size": 16, "compact_scales": False}, {"bits": 8}],
    ids=str,
)
def test_calibration_lowers_the_error_on_other_inputs_at_the_same_size(settings, tmp_path):
    session = load_plain_file(tmp_path, NODES, WEIGHTS)
    plain, calibrated = (
        S.quantize_weights(**settings, int8_compute=False, **more) for more in ({}, {"calibration": DATA})
    )
    assert measure(session, calibrated) < 0.8 * measure(session, plain)
    assert session.preview(calibrated).diff.bytes_after == session.preview(plain).diff.bytes_after


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("later", [S.infer_shapes(), S.simplify()], ids=lambda each: each.name)
def test_plain_onnx_runtime_is_right_with_its_optimizations_off(bits, later, tmp_path):
    session = load_plain_file(tmp_path, "y = MatMul(x, w)", {"w": RNG.normal(size=(72, 1200))})
    session.apply(S.quantize_weights(bits=bits, calibration=DATA))
    session.apply(later)
    (product,) = (node for node in session.bundle["model"].graph if node.op_type == "MatMulNBits")
    assert len(product.inputs) <= 4
    file, options = session.save(tmp_path / "small.onnx"), ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    actual = ort.InferenceSession(file, options).run(None, draw(0))[0]
    # That path does not round the activations.
    assert relative_error(actual, session.run(**draw(0))["y"]) < 0.01


def test_measuring_one_layer_at_a_time_gives_the_same_weights(tmp_path, monkeypatch):
    session, surgery = load_plain_file(tmp_path, NODES, WEIGHTS), S.quantize_weights(bits=4, calibration=DATA)
    together, held = list_arrays(session.preview(surgery)), []
    fill = covariances._fill_covariances
    monkeypatch.setattr(covariances, "_MIN_BYTES_AT_ONCE", 0)
    monkeypatch.setattr(covariances, "_fill_covariances", lambda *given: held.append(len(given[2])) or fill(*given))
    assert list_arrays(session.preview(surgery)) == together
    assert held == [1, 1]


@pytest.mark.parametrize("bits", [4, 8])
def test_dead_inputs_zero_weights_and_a_massive_first_token_stay_finite_and_close(bits, tmp_path):
    weights = {name: array.copy() for name, array in WEIGHTS.items()}
    weights["a"][:, :40], weights["b"][:, 0], weights["b"][:, 1] = 0, 0, 1e-25
    session = load_plain_file(tmp_path, NODES, weights)
    data = [{"x": each["x"].copy()} for each in DATA]
    for each in data:
        each["x"][0, :2] = 1e5
    assert measure(session, S.quantize_weights(bits=bits, calibration=data)) < 4 / 2**bits


def test_activations_that_overflow_are_refused_by_name(tmp_path):
    session = load_plain_file(tmp_path, NODES, WEIGHTS)
    with pytest.raises(nb.Error, match="'x' holds NaN or overflows"):
        session.preview(S.quantize_weights(calibration=[{"x": each["x"] * 1e30} for each in DATA]))


def test_settings_that_contradict_each_other_are_refused(tmp_path):
    session = load_plain_file(tmp_path, NODES, WEIGHTS)
    with pytest.raises(nb.Error, match="reads no calibration"):
        session.preview(S.quantize_weights(method="rtn", calibration=DATA))
    with pytest.raises(nb.Error, match="there is none"):
        session.preview(S.quantize_weights(hold_out=True))


def test_held_out_examples_do_not_reach_the_weights(tmp_path):
    session = load_plain_file(tmp_path, NODES, WEIGHTS)

    def quantize(changed):
        data = [draw(99) if index == changed else each for index, each in enumerate(DATA)]
        return list_arrays(session.preview(S.quantize_weights(bits=4, calibration=data, hold_out=True)))

    assert quantize(None) == quantize(4) != quantize(3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_calibrates_on_its_own_text_and_replays_without_data(name):
    _, session = exported(name)
    session.optimize()
    modules = {module_of(node) for node in session.bundle["decoder"].graph}
    expected, errors = session.run(**batch(3, 17))["logits"], []
    for method in ("rtn", "gptq"):
        step = session.apply(S.quantize_weights(bits=4, method=method, exclude="*.0.mlp"))
        errors.append(relative_error(session.run(**batch(3, 17))["logits"], expected))
        assert {module_of(node) for node in session.bundle["decoder"].graph} == modules
        assert "MatMulNBits" in op_types(session)
        assert not session.sizes().duplicates
        recipe = session.recipe
        session.undo()
    assert errors[1] < errors[0]
    assert "that the model generated" in step.notes[0]
    assert list_arrays(exported(name)[1].replay(recipe)[-1]) == list_arrays(step)


def test_weights_inside_a_branch_get_plain_rounding_and_the_step_says_so(tmp_path):
    branches = "then_branch = t () => (float[N, M] p) { r = Relu(h)  p = MatMul(r, b) }"
    branches += ", else_branch = e () => (float[N, M] q) { q = Neg(h) }"
    nodes = f"h = MatMul(x, a)  c = Constant<value = bool {{1}}>()  y = If<{branches}>(c)"
    step = load_plain_file(tmp_path, nodes, WEIGHTS).preview(S.quantize_weights(bits=4, calibration=DATA))
    assert step.matched == 2
    assert step.notes[1].startswith("1 weight, such as that of")


def test_compact_scales_survive_simplify():
    _, session = exported("llama")
    session.apply(S.quantize_weights(bits=4))
    expected = session.run(**batch(2, 5))["logits"]
    session.apply(S.simplify())
    np.testing.assert_array_equal(session.run(**batch(2, 5))["logits"], expected)


@pytest.mark.parametrize("surgery", [S.quantize_dynamic(), S.quantize_weights(calibration=DATA)], ids=["int8", "gptq"])
def test_an_old_file_is_raised_to_the_opset_that_it_needs(surgery, tmp_path):
    session = nb.load(write_file(tmp_path, NODES, WEIGHTS, x="N, 72", opset=7, ir_version=3))
    assert 0 < measure(session, surgery) < 0.05
    assert any("now has opset 11" in note for note in session.undone[0].notes)
