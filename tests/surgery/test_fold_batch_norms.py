import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from tests.models import op_types

NORM = "BatchNormalization<epsilon = 0.01>(h, gamma, beta, mean, variance)"


def write_file(tmp_path, nodes, x, shapes, outputs="y", opset=15):
    """Save a graph with random weights of `shapes`, and the parameters of a batch norm over 6 channels."""
    rng = np.random.default_rng(0)
    shapes = {**dict.fromkeys(("gamma", "beta", "mean", "variance"), (6,)), **shapes}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["variance"] = np.abs(arrays["variance"])
    dims = ", ".join(["N", *map(str, x)])
    results = ", ".join(f"float[{', '.join('?' * (len(x) + 1))}] {name}" for name in outputs.split())
    text = f'<ir_version: 8, opset_import: ["": {opset}]> g (float[{dims}] x) => ({results}) {{ {nodes} }}'
    ir.save(
        ir.from_onnx_text(text, [ir.tensor(each, name=name) for name, each in arrays.items() if name in nodes]),
        tmp_path / "a.onnx",
    )
    return tmp_path / "a.onnx"


def assert_same_results(session, path, x):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    feeds = {"x": np.random.default_rng(1).normal(size=(3, *x)).astype(np.float32)}
    expected = ort.InferenceSession(path, options).run(None, feeds)
    for actual, each in zip(session.run(**feeds).values(), expected, strict=True):
        np.testing.assert_allclose(actual, each, atol=1e-4, rtol=1e-5)
    onnx.checker.check_model(session.save(path.with_name("b.onnx")), full_check=True)


FOLDED = {
    "conv": (f"h = Conv(x, w, b) y = {NORM}", (4, 5, 5), {"w": (6, 4, 3, 3), "b": (6,)}),
    "grouped conv, no bias": (f"h = Conv<group = 2>(x, w) y = {NORM}", (4, 5), {"w": (6, 2, 3)}),
    "transposed conv": (f"h = ConvTranspose(x, w, b) y = {NORM}", (6, 5, 5), {"w": (6, 6, 2, 2), "b": (6,)}),
    "grouped transposed conv": (f"h = ConvTranspose<group = 2>(x, w) y = {NORM}", (4, 5, 5), {"w": (4, 3, 2, 2)}),
    "gemm": (f"h = Gemm<alpha = 2.0, beta = 0.5, transB = 1>(x, w, b) y = {NORM}", (6,), {"w": (6, 6), "b": (1,)}),
    "matmul and add": (f"p = MatMul(x, w) h = Add(b, p) y = {NORM}", (6,), {"w": (6, 6), "b": (6,)}),
    "transposed matmul": (f"t = Transpose(w) h = MatMul(x, t) y = {NORM}", (6,), {"w": (6, 6)}),
    "frozen": (
        "h = Conv(x, w) s = Mul(h, a) y = Add(s, b)",
        (4, 6, 6),
        {"w": (6, 4, 1, 1), "a": (1, 6, 1, 1), "b": (6, 1, 1)},
    ),
}


@pytest.mark.parametrize(("nodes", "x", "shapes"), FOLDED.values(), ids=FOLDED)
def test_one_layer_is_left_and_computes_the_same(nodes, x, shapes, tmp_path):
    path = write_file(tmp_path, nodes, x, shapes)
    session = nb.load(path)
    assert session.apply(S.fold_batch_norms()).matched == 1
    assert len(op_types(session)) == 1
    assert_same_results(session, path, x)


def test_another_reader_of_the_weight_keeps_it_and_two_calls_of_a_module_share_theirs(tmp_path):
    second = NORM.replace("(h,", "(k,")
    nodes = f"h = Conv(x, w) y = {NORM} n = Neg(x) k = Conv(n, w) z = {second} plain = Conv(x, w)"
    path = write_file(tmp_path, nodes, (4, 5, 5), {"w": (6, 4, 3, 3)}, "y z plain")
    session = nb.load(path)
    assert session.apply(S.fold_batch_norms()).matched == 2
    assert sum(len(weight.tensor.shape) == 4 for weight in session.sizes().weights) == 2
    assert_same_results(session, path, (4, 5, 5))


TRAINING = "y, m, v = BatchNormalization<training_mode = 1>(h, gamma, beta, mean, variance)"
LEFT = {
    "training mode": (f"h = Conv(x, w) {TRAINING}", (4, 5), {"w": (6, 4, 1)}, "y"),
    "another reader": (f"h = Conv(x, w) y = {NORM}", (4, 5), {"w": (6, 4, 1)}, "y h"),
    "right before it": (f"c = Conv(x, w) h = Relu(c) y = {NORM}", (4, 5), {"w": (6, 4, 1)}, "y"),
    "the axis that it normalizes": (f"h = MatMul(x, w) y = {NORM}", (6, 6), {"w": (6, 6)}, "y"),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_cannot_be_folded_is_left_with_the_reason(reason, tmp_path):
    step = nb.load(write_file(tmp_path, *LEFT[reason])).preview(S.fold_batch_norms())
    assert not step.matched
    assert reason in step.skipped[0].reason


def test_a_scale_along_another_axis_is_no_batch_norm(tmp_path):
    shapes = {"w": (6, 4, 1, 1), "a": (6,), "b": (6,)}
    path = write_file(tmp_path, FOLDED["frozen"][0], (4, 6, 6), shapes)
    assert not nb.load(path).preview(S.fold_batch_norms()).matched


def test_optimize_folds_a_resnet_whose_convolutions_keep_their_modules():
    import torch

    model = nb.tiny("resnet")
    generator = torch.Generator().manual_seed(0)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5, generator=generator)
    session = nb.export(model)
    assert [step.surgery.name for step in session.optimize()] == ["fold_batch_norms"]
    assert "BatchNormalization" not in op_types(session)
    convolutions = {path for path, each in model.named_modules() if isinstance(each, torch.nn.Conv2d)}
    assert {module_of(node) for node in session.bundle["model"].graph if node.op_type == "Conv"} == convolutions
    parity = session.parity()
    assert parity.finding == "rounding"
    assert parity.locate() is None
