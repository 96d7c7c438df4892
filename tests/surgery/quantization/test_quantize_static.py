import json
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from nbtools.surgery.quantization.static import surgery as static
from nbtools.surgery.quantization.static.histograms import ActivationHistogram
from tests.models import batch, exported, op_types

CNN = """
    [stem] c0 = Conv<pads = [1, 1, 1, 1]>(x, w0)
    [norm] n0 = BatchNormalization(c0, gamma, beta, mean, variance)
    r0 = Relu(n0)
    p0 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r0)
    [depthwise] c1 = Conv<pads = [1, 1, 1, 1], group = 16>(p0, w1, b1)
    zero = Constant<value = float {0}>()  six = Constant<value = float {6}>()
    r1 = Clip(c1, zero, six)
    [pointwise] c2 = Conv(r1, w2, b2)
    sum = Add(c2, p0)
    r2 = Relu(sum)
    both = Concat<axis = 1>(r2, r1)
    pooled = GlobalAveragePool(both)
    flat = Flatten(pooled)
    [head] y = Gemm<transB = 1>(flat, w3, b3)
"""
CNN_SHAPES = {"w0": (16, 3, 3, 3), "w1": (16, 1, 3, 3), "w2": (16, 16, 1, 1), "w3": (10, 32), "b3": (10,)}
CNN_SHAPES |= dict.fromkeys(("gamma", "beta", "mean", "variance", "b1", "b2"), (16,))


def draw_weights(shapes):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}
    return {name: np.abs(each) + 0.5 if name == "variance" else each for name, each in weights.items()}


def write_file(tmp_path, nodes, weights, x="N, 3, H, W", y="N, M", opset=18, ir_version=8):
    text = f'<ir_version: {ir_version}, opset_import: ["": {opset}]> g (float[{x}] x) => (float[{y}] y) {{ {nodes} }}'
    tensors = [ir.tensor(np.asarray(each, np.float32), name=name) for name, each in weights.items()]
    model = ir.from_onnx_text(text, tensors)
    if ir_version < 4:
        model.graph.inputs.extend(model.graph.initializers.values())
    ir.save(model, tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


def draw_examples(shape, count=16, seed=0):
    return [{"x": each} for each in np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)]


def run_file(path, feeds, is_optimized=True):
    options = ort.SessionOptions()
    if not is_optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options).run(None, feeds)[0]


def save_checked(session, tmp_path):
    path = session.save(tmp_path / "int8.onnx", overwrite=True)
    onnx.checker.check_model(path, full_check=True)
    return path


def measure_error(session, path, feeds):
    """The saved file's relative error in plain ONNX Runtime."""
    expected = run_file(path, feeds)
    return np.linalg.norm(run_file(save_checked(session, path.parent), feeds) - expected) / np.linalg.norm(expected)


def count_fused_operators(session, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(save_checked(session, tmp_path), options)
    return Counter(node.op_type for node in ir.load(tmp_path / "fused.onnx").graph)


def find_node(session, name):
    return next(node for model in session.bundle.values() for node in model.graph if node.name == name)


PICTURES = draw_examples((1, 3, 8, 8))
OTHER_SIZE = draw_examples((3, 3, 10, 6), seed=1)[0]


@pytest.fixture
def cnn(tmp_path):
    return write_file(tmp_path, CNN, draw_weights(CNN_SHAPES))


@pytest.mark.quick
def test_a_cnn_is_whole_node_units_that_run_in_integers_from_end_to_end(cnn, tmp_path):
    session = nb.load(cnn)
    step = session.apply(S.quantize_static(calibration=PICTURES))
    assert (step.matched, step.skipped) == (4, [])
    assert {"BatchNormalization", "Relu", "Clip"}.isdisjoint(op_types(session))
    for name in ("stem", "depthwise", "pointwise", "head"):
        layer = find_node(session, name)
        assert [node.op_type for node in layer.successors()] == ["QuantizeLinear"]
        x, weight, bias = (value.producer().inputs for value in layer.inputs)
        assert [each[0].dtype.name for each in (x, weight, bias)] == ["UINT8", "INT8", "INT32"]
        x_scale, weight_scales, bias_scales = (each[1].const_value.numpy() for each in (x, weight, bias))
        assert weight_scales.shape == (weight[0].shape[0],)
        np.testing.assert_array_equal(bias_scales, x_scale * weight_scales)
    fused = count_fused_operators(session, tmp_path)
    assert [fused[name] for name in ("QLinearConv", "QLinearAdd", "QLinearConcat", "QGemm")] == [3, 1, 1, 1]
    assert (fused["QuantizeLinear"], fused["DequantizeLinear"]) == (1, 1)
    assert 0 < measure_error(session, cnn, OTHER_SIZE) < 0.03


LAYERS = {
    "grouped conv, no bias": ("y = Conv<group = 2>(x, w)", {"w": (6, 2, 3)}, (2, 4, 9)),
    "conv, then its bias": ("h = Conv(x, w) y = Add(h, b)", {"w": (6, 4, 3), "b": (6, 1)}, (2, 4, 9)),
    "transposed conv": ("y = ConvTranspose<group = 2>(x, w, b)", {"w": (4, 3, 2), "b": (6,)}, (2, 4, 9)),
    "matmul": ("y = MatMul(x, w)", {"w": (9, 5)}, (2, 4, 9)),
    "matmul, bias, relu": ("h = MatMul(x, w) a = Add(b, h) y = Relu(a)", {"w": (9, 5), "b": (5,)}, (2, 4, 9)),
    "transposed matmul": ("t = Transpose(w) h = MatMul(x, t) y = Add(h, b)", {"w": (9, 9), "b": (9,)}, (8, 9)),
    "gemm": ("y = Gemm(x, w, b)", {"w": (9, 9), "b": (1, 9)}, (8, 9)),
    "scaled gemm": ("y = Gemm<alpha = 2.0, beta = 3.0>(x, w, b)", {"w": (9, 9), "b": (9,)}, (8, 9)),
    "gemm onto a residual": ("y = Gemm(x, w, x)", {"w": (9, 9)}, (8, 9)),
    "a gate": (
        "h = Conv(x, w) g = Sigmoid(h) m = Mul(h, g) k = Mul(m, a) y = Conv(k, w)",
        {"w": (4, 4, 1), "a": (4, 1)},
        (2, 4, 9),
    ),
}


@pytest.mark.parametrize("weights_only", [None, "*"])
@pytest.mark.parametrize(("nodes", "shapes", "x"), LAYERS.values(), ids=LAYERS)
def test_each_kind_of_layer_stays_close(nodes, shapes, x, weights_only, tmp_path):
    dims = ", ".join("?" * len(x))
    path = write_file(tmp_path, nodes, draw_weights(shapes), dims, dims)
    session = nb.load(path)
    assert session.apply(S.quantize_static(draw_examples(x), weights_only=weights_only)).matched
    assert not any(weight.name == "w" for weight in session.sizes().weights)
    assert not weights_only or "QuantizeLinear" not in op_types(session)
    assert 0 < measure_error(session, path, draw_examples((3, *x[1:]), seed=1)[0]) < 0.05


@pytest.mark.parametrize(
    ("nodes", "weight", "x"),
    [
        ("y = Conv(x, w)", (8, 16, 3, 3), (1, 16, 5, 5)),
        ("y = Conv(x, w)", (8, 3, 3, 3), (1, 3, 5, 5)),
        ("y = Conv<group = 16>(x, w)", (16, 1, 3, 3), (1, 16, 5, 5)),
        ("y = Conv<group = 2>(x, w)", (8, 3, 3, 3), (1, 6, 5, 5)),
        ("y = MatMul(x, w)", (65, 8), (4, 65)),
    ],
)
def test_the_largest_inputs_do_not_saturate_an_integer_kernel(nodes, weight, x, tmp_path):
    """On a CPU without VNNI, full 8-bit weights fail this."""
    dims, rng = ", ".join("?" * len(x)), np.random.default_rng(0)
    weights = {"w": rng.uniform(0.9, 1, weight) * rng.choice([0.01, 1], weight, p=[0.8, 0.2])}
    weights["w"] = np.where(rng.random(weight) < 0.2, 1, weights["w"])
    session = nb.load(write_file(tmp_path, nodes, weights, dims, dims))
    examples = [{"x": np.full(x, level, np.float32)} for level in (0.25, 0.5, 0.75, 1)]
    session.apply(S.quantize_static(examples, exclude=[]))
    path = save_checked(session, tmp_path)
    exact = run_file(path, examples[-1], is_optimized=False)
    np.testing.assert_allclose(run_file(path, examples[-1]), exact, atol=exact.max() / 150)


def test_a_channel_with_tiny_weights_keeps_its_bias(tmp_path):
    weights = draw_weights({"w": (4, 3, 1, 1)}) | {"b": np.array([3, -3, 0, 1])}
    weights["w"][:3] *= np.array([1e-12, 0, 0]).reshape(3, 1, 1, 1)
    path = write_file(tmp_path, "y = Conv(x, w, b)", weights, y="N, 4, H, W")
    session = nb.load(path)
    session.apply(S.quantize_static(PICTURES))
    np.testing.assert_allclose(session.run(**OTHER_SIZE)["y"][0, :3, 0, 0], [3, -3, 0], atol=0.05)


def test_the_bias_makes_up_for_the_rounding_of_weights_on_inputs_far_from_zero(tmp_path):
    path = write_file(tmp_path, "y = MatMul(x, w)", draw_weights({"w": (64, 64)}), "N, 64")
    examples = [{"x": each["x"] / 100 + np.arange(64, dtype=np.float32)} for each in draw_examples((4, 64))]
    session = nb.load(path)
    session.apply(S.quantize_static(examples[1:], weights_only="*"))
    error = run_file(save_checked(session, tmp_path), examples[0], is_optimized=False) - run_file(path, examples[0])
    assert np.abs(error).max() < 0.01  # Plain rounding gives about 1.


@pytest.mark.parametrize("name", ["stem", "norm", "pointwise"])
def test_an_excluded_layer_stays_in_floating_point_also_in_onnx_runtime(name, cnn, tmp_path):
    session = nb.load(cnn)
    step = session.apply(S.quantize_static(PICTURES, exclude=name))
    assert (step.matched, [skip.reason for skip in step.skipped]) == (3, ["it is excluded"])
    assert find_node(session, "stem" if name == "norm" else name).inputs[1].const_value.dtype == ir.DataType.FLOAT
    assert count_fused_operators(session, tmp_path)["QLinearConv"] == 2


def test_an_activation_with_outliers_stays_in_floating_point_unless_nothing_is_to_be_spared(tmp_path):
    weights = draw_weights({"a": (32, 1024), "b": (1024, 32)})
    weights["a"][:, 0] *= 500
    weights["b"][0] /= 500
    path = write_file(tmp_path, "[up] h = MatMul(x, a) [down] y = MatMul(h, b)", weights, "N, 32")
    session, (held_out, *examples) = nb.load(path), draw_examples((8, 32))
    notes = "\n".join(session.apply(S.quantize_static(examples)).notes)
    assert "inputs have outliers that 8 bits cannot hold: down." in notes
    assert measure_error(session, path, held_out) < 0.2
    session.undo()
    assert "outliers" not in "".join(session.apply(S.quantize_static(examples, exclude=[])).notes)
    assert measure_error(session, path, held_out) > 0.6


def test_a_rare_outlier_is_clipped_and_a_common_value_is_not():
    histogram, usual = ActivationHistogram(), np.random.default_rng(0).uniform(-1, 4, 10**6).astype(np.float32)
    histogram.observe(usual)
    assert histogram.choose_range() == pytest.approx((-1, 4), rel=0.01)
    for _ in range(20):
        histogram.observe(usual)
    histogram.observe(np.float32([40]))
    assert 3.9 < histogram.choose_range()[1] < 10


def test_an_input_without_a_finite_range_is_named(tmp_path):
    path = write_file(tmp_path, "h = Log(x) [layer] y = MatMul(h, w)", draw_weights({"w": (4, 4)}), "N, 4")
    step = nb.load(path).preview(S.quantize_static(draw_examples((2, 4))))
    assert "no finite range: layer." in step.notes[1]


def test_blame_finds_the_harmful_convolution_and_repair_spares_it_with_one_calibration(tmp_path, monkeypatch):
    weights = draw_weights(CNN_SHAPES)
    # The stem ignores a channel of the input, whose weight then takes up the whole int8 range.
    weights["w0"][:, 2] *= 300
    session, calls = nb.load(write_file(tmp_path, CNN, weights)), []
    measure = static.measure_histograms
    monkeypatch.setattr(static, "measure_histograms", lambda *args: calls.append(1) or measure(*args))
    examples = [{"x": each["x"] * np.float32([1, 1, 0]).reshape(3, 1, 1)} for each in draw_examples((4, 3, 8, 8))]
    blame = session.apply(S.quantize_static(examples[2:])).blame(examples[0])
    assert blame.ranking[0].module == "stem"
    assert blame.ranking[0].kl > 5 * blame.ranking[1].kl
    repair = blame.repair(blame.kl / 4, held_out=examples[1])
    assert repair.parameters == {"exclude": ["stem"]}
    assert len(calls) == 2  # For the step, and for all tries of the repair.
    session.undo()
    assert session.apply(repair).matched == 3


def test_blame_counts_the_rounding_of_an_input_against_the_layer_that_reads_it(tmp_path):
    weights = draw_weights({"a": (32, 32), "b": (32, 32)})
    weights["a"][:, 0] *= 500
    weights["b"][0] = 0
    session = nb.load(write_file(tmp_path, "[up] h = MatMul(x, a) [down] y = MatMul(h, b)", weights, "N, 32"))
    held_out, *examples = draw_examples((8, 32))
    blame = session.apply(S.quantize_static(examples, exclude=[])).blame(held_out)
    assert all(share.kl > blame.kl / 2 > 0.05 for share in blame.ranking)


def test_a_file_of_ir_3_and_opset_9_is_quantized_and_blamed(tmp_path):
    nodes = """
        [first] c = Conv(x, w, b)  r = Clip<min = 0.0, max = 6.0>(c)  p = GlobalAveragePool(r)
        flat = Squeeze<axes = [2, 3]>(p)  [last] y = MatMul(flat, v)
    """
    weights = draw_weights({"w": (16, 3, 3, 3), "b": (16,), "v": (16, 32)})
    path = write_file(tmp_path, nodes, weights, opset=9, ir_version=3)
    session = nb.load(path)
    step = session.apply(S.quantize_static(PICTURES))
    assert step.matched == 2
    assert "opset 13" in "".join(step.notes)
    assert 0 < measure_error(session, path, OTHER_SIZE) < 0.03
    assert {"first", "last"} <= {share.module for share in step.blame(OTHER_SIZE).ranking}


def test_a_second_time_changes_nothing_and_the_recipe_needs_the_data_again(cnn, tmp_path):
    session = nb.load(cnn)
    session.apply(S.quantize_static(iter(PICTURES)))
    again = session.preview(S.quantize_static(PICTURES))
    assert (again.matched, bool(again.diff), again.skipped[0].reason) == (0, False, "it is already quantized")
    recipe = tmp_path / "recipe.json"
    session.recipe.save(recipe)
    assert json.loads(recipe.read_text())["steps"][0]["needs_calibration"]
    replayed = nb.load(cnn)
    replayed.replay(recipe, calibration=PICTURES)
    assert not nb.diff(session, replayed)


@pytest.mark.parametrize(("data", "message"), [(None, "needs data"), ([], "empty"), (PICTURES[:1], "too little")])
def test_it_refuses_to_guess_the_ranges(data, message, cnn):
    with pytest.raises(nb.Error, match=message):
        nb.load(cnn).preview(S.quantize_static(calibration=data))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_an_optimized_generator_keeps_its_modules_its_float_logits_and_one_copy_of_a_tied_weight(name):
    _, session = exported(name)
    session.optimize()
    before = {module_of(node) for model in session.bundle.values() for node in model.graph}
    step = session.apply(S.quantize_static([batch(8, 16, seed=seed) for seed in range(2)]))
    assert step.matched
    assert {module_of(node) for model in session.bundle.values() for node in model.graph} <= before
    assert "lm_head" in "".join(step.notes)
    assert not any(each.copies[0].nbytes > 4096 for each in session.sizes().duplicates)
    assert session.parity(max_new_tokens=3).kl < 0.1


def test_the_prefill_graph_and_the_decoder_share_their_ranges():
    _, session = exported("gpt2")
    session.apply(S.split_prefill())
    session.apply(S.quantize_static([batch(8, 16)]))
    prefill, decoder = (
        {node.inputs[1].const_value.numpy().item() for node in model.graph if node.op_type == "QuantizeLinear"}
        for model in (session.bundle["prefill"], session.bundle["decoder"])
    )
    # The prefill graph gives its LM head only the last position, under another name.
    assert len(prefill & decoder) >= len(decoder) - 1 > 10


def test_a_relu_that_was_fused_into_its_gemm_is_no_obstacle(tmp_path):
    nodes = "h = MatMul(x, w) a = Add(h, b) y = Relu(a)"
    path = write_file(tmp_path, nodes, draw_weights({"w": (9, 5), "b": (5,)}), "N, 9")
    session = nb.load(path)
    session.apply(S.fuse_linear())
    assert op_types(session) == ["FusedGemm"]
    held_out, *examples = draw_examples((8, 9))
    assert session.apply(S.quantize_static(examples)).matched == 1
    assert 0 < measure_error(session, path, held_out) < 0.03


def test_float16_afterwards_keeps_the_scales_in_float32(tmp_path):
    cnn = write_file(tmp_path, CNN, draw_weights(CNN_SHAPES), opset=21, ir_version=10)
    session = nb.load(cnn)
    session.apply(S.quantize_static(PICTURES, exclude=["pointwise", "head"]))
    assert session.apply(S.to_float16()).matched
    scales = [node.inputs[1] for node in session.bundle["model"].graph if node.op_type.endswith("uantizeLinear")]
    assert {each.dtype for each in scales} == {ir.DataType.FLOAT}
    assert measure_error(session, cnn, OTHER_SIZE) < 0.03
