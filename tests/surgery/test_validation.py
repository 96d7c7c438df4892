"""A graph that loaded and passed `onnx.checker` before a surgery still does afterwards."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.io.protos import to_proto
from nbtools.graph.io.weightless import serialize_without_weights
from nbtools.graph.values import dims_of
from nbtools.surgery.definition import SURGERIES

pytestmark = pytest.mark.quick

SIGNATURE = "(float[n, 4] x) => (float[n, 4] y) <float[n, 4] a>"
BODY = "a = Relu(x)  y = Neg(a)"


def preview(session, edit, promise="exact"):
    surgery = S.define(promise=promise)(edit)()
    del SURGERIES[surgery.name]
    return session.preview(surgery)


def insert(draft, op_type, *operands, **attributes):
    (relu,) = draft.nodes("Relu")
    inputs = [relu.inputs[0], *(draft.constant("operand", each) for each in operands)]
    relu.replace_input_with(0, draft.add(op_type, inputs, beside=relu, **attributes).outputs[0])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "message"),
    [
        # ONNX Runtime loads this one.
        ("LayerNormalization", [np.ones(4, np.float32)], {}, "onnx.checker rejects.*LayerNormalization.*13"),
        ("Softmax", [], {"axes": 1}, "onnx.checker rejects.*axes"),
        ("Add", [np.ones(4, np.int64)], {}, "Types or shapes clash.*int64"),
        ("Add", [np.ones(5, np.float32)], {}, "Types or shapes clash.*Incompatible"),
        ("MatMul", [np.ones((40, 40), np.float32)], {}, "Types or shapes clash.*Incompatible"),
        ("MatMul", [np.ones((4, 400), np.float32)], {}, r"Types or shapes clash.*400"),
        # The checker passes this one.
        ("Nonsense", [], {"domain": "com.microsoft"}, "ONNX Runtime cannot load.*Nonsense"),
    ],
)
def test_a_new_fault_is_refused_with_its_reason(load, op_type, operands, attributes, message):
    def edit(draft):
        insert(draft, op_type, *operands, **attributes)

    with pytest.raises(nb.Error, match=f"edit leaves a broken graph. {message}.*session is unchanged"):
        preview(load(SIGNATURE, BODY, opset=13), edit)


def test_an_operator_with_no_kernel_for_its_type_is_refused(load):
    def edit(draft):
        next(draft.nodes("Neg")).op_type = "Hardmax"

    with pytest.raises(nb.Error, match=r"cannot load.*implementation for Hardmax"):
        preview(load("(double[n] x) => (double[n] y)", "y = Neg(x)"), edit)


def test_a_file_is_held_only_to_the_checks_that_it_passed(load):
    def valid(draft):
        insert(draft, "Abs")

    def invalid(draft):
        insert(draft, "Abs", axis=1)

    session = load(SIGNATURE, "a = Relu(x)  y = custom.Unknown(a)")
    assert preview(session, valid).notes == []
    with pytest.raises(nb.Error, match=r"onnx\.checker rejects"):
        preview(session, invalid)


def test_shapes_that_went_stale_are_removed(load, tmp_path):
    def widen(draft):
        insert(draft, "MatMul", np.ones((4, 6), np.float32))

    session = load("(float[n, 4] x) => (float y) <float[n, 4] a>", "a = Relu(x)  y = ReduceSum<keepdims = 0>(a)")
    step = session.apply(preview(session, widen))
    assert "loses 1 declared shape" in step.notes[0]
    onnx.checker.check_model(session.save(tmp_path / "wide.onnx"), full_check=True)
    assert session.run(x=np.ones((1, 4)))["y"] == 24


@pytest.mark.parametrize(("first", "dims"), [("Abs(x)", ["n", 4]), ("com.microsoft.Inverse(square)", [None, None])])
def test_a_new_output_gets_the_type_and_rank_that_the_checker_demands(load, first, dims, tmp_path):
    def add_an_output(draft):
        draft.graph.outputs.append(next(draft.nodes("Relu")).inputs[0])

    body = f"square = Constant<value = float[2, 2] {{1, 0, 0, 1}}>()  b = {first}  a = Relu(b)  y = ReduceSum(a)"
    session = load("(float[n, 4] x) => (float[1, 1] y)", body)
    session.apply(preview(session, add_an_output, "interface"))
    assert dims_of(session.bundle["model"].graph.outputs[1]) == dims
    onnx.checker.check_model(session.save(tmp_path / "more.onnx"), full_check=True)


def test_the_checks_copy_no_weight_wherever_it_lies():
    branch = "() => (float[n, 256] {0}) {{ w = Constant<value_float = 1.0>()  {0} = MatMul(a, w) }}".format
    model = ir.from_onnx_text(
        f"""<ir_version: 10, opset_import: ["": 21]> g (float[n, 256] x, bool flag) => (float[n, 256] y)
        <float v = {{1}}> {{ a = MatMul(x, v)
        y = If(flag) <then_branch = one {branch("p")}, else_branch = other {branch("q")}> }}"""
    )
    weight = ir.tensor(np.ones((256, 256), np.float32))
    model.graph.initializers["v"].const_value = weight
    for node in (node for node in model.graph.all_nodes() if node.op_type == "Constant"):
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", weight)
    graph = serialize_without_weights(model)
    assert len(graph) < 1000
    onnx.checker.check_model(graph, full_check=True)


@pytest.mark.parametrize("is_centred", [True, False], ids=["layer norm", "RMS norm"])
def test_exposing_across_a_fused_norm_writes_no_operator_that_the_opset_lacks(load, is_centred, tmp_path):
    add = "total = Add(x, other)  mean = ReduceMean<axes = [-1]>(total)  c = Sub(total, mean)"
    body = f"""other = Sin(x)  {add if is_centred else "c = Add(x, other)"}  square = Mul(c, c)
        variance = ReduceMean<axes = [-1]>(square)  safe = Add(variance, epsilon)  deviation = Sqrt(safe)
        unit = Div(c, deviation)  y = Mul(unit, scale)"""
    signature = "(float[n, 3] x) => (float[n, 3] y) <float epsilon = {0.1}, float[3] scale = {1, 2, 3}>"
    model = to_proto(load(signature, body, opset=13).bundle["model"])
    for index, node in enumerate(model.graph.node):
        node.metadata_props.add(key="nbtools.module", value="block" if index < 2 else "norm")
    onnx.save(model, tmp_path / "modules.onnx")
    session, x = nb.load(tmp_path / "modules.onnx"), np.array([[1, -2, 4]], np.float32)
    expected = session.run(x=x)["y"]
    assert session.apply(S.fuse_norms()).matched == 1
    session.apply(S.expose("block"))
    np.testing.assert_allclose(list(session.run(x=x).values()), [expected, x + np.sin(x)], rtol=1e-5)
