"""Locate without PyTorch: between two files, across a step, and the first NaN."""

import numpy as np
import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.graph.texts import normal, open_session, parse
from tests.models import exported

pytestmark = pytest.mark.quick

X, LAYERS = normal(5, 48), 4


def build_stack(prefix="", is_fused=False, activations=(), **changed):
    """Residual layers. Nodes are named `product2` and so on, and values after `prefix`, in a way that may collide."""
    lines, weights, count = [], {}, iter(range(1000))
    state = "x"
    for layer in range(LAYERS):
        weights |= {f"w{layer}": normal(48, 48, seed=layer) / 7, f"b{layer}": normal(48, seed=layer)}
        steps = [("product", "MatMul", f", w{layer}"), ("bias", "Add", f", b{layer}")]
        steps = [("product", "Gemm", f", w{layer}, b{layer}")] if is_fused else steps
        steps += [("activation", dict(activations).get(layer, "Tanh"), ""), ("residual", "Add", f", {state}")]
        for name, op_type, more in steps:
            output = "y" if (name, layer) == ("residual", LAYERS - 1) else f"{prefix}v{next(count)}"
            lines.append(f"[{name}{layer}] {output} = {op_type}({state}{more})")
            state = output
    weights |= {name: change(weights[name]) for name, change in changed.items()}
    return parse("g (float[n, 48] x) => (float[n, 48] y) { " + "\n".join(lines) + " }", **weights)


def change_one_element(array):
    return array + (np.arange(array.size) == 7).reshape(array.shape).astype("f") / 10


FORMS = {"same": {}, "renamed": {"prefix": "other"}, "fused": {"is_fused": True}}


@pytest.mark.parametrize("ours", FORMS)
@pytest.mark.parametrize("theirs", ["same", "fused"])
@pytest.mark.parametrize(
    ("fault", "node"),
    [
        ({}, None),
        ({"w2": lambda w: w * 1.002}, "product2"),
        ({"w0": lambda w: w.T}, "product0"),
        ({"w1": change_one_element, "w3": lambda w: -w}, "product1"),
        ({"b3": change_one_element}, "bias3"),
        ({"activations": {1: "Sigmoid"}}, "activation1"),
    ],
)
def test_the_first_node_that_departs_is_named(ours, theirs, fault, node):
    session = open_session(build_stack(**FORMS[ours], **fault))
    location = session.parity(x=X, reference=build_stack(**FORMS[theirs])).locate()
    assert (location and location.node) == (node and node.replace("bias", "product" if ours == "fused" else "bias"))


def test_a_node_that_does_nothing_any_more_departs_though_the_reference_has_its_output_too():
    session = open_session(build_stack(activations={2: "Identity"}))
    assert session.parity(x=X, reference=build_stack()).locate().node == "activation2"


def test_the_location_explains_itself_and_opens_there(tmp_path):
    onnx.save(build_stack(), tmp_path / "a.onnx")
    onnx.save(build_stack(w2=lambda w: w * 1.1), tmp_path / "b.onnx")
    location = nb.load(tmp_path / "b.onnx").parity(reference=tmp_path / "a.onnx").locate()
    assert (location.node, location.module, location.first_nan) == ("product2", "", None)
    assert "product2 (MatMul) is the first node that departs from the reference. Its output is off by 10%" in repr(
        location
    )
    view = location.view()
    assert (view.selection.name, view.overlay.name) == ("product2", "error")
    view.run(x=X)
    assert view.overlay.by_node[view.selection.nodes[0]] == pytest.approx(0.1, rel=1e-3)
    assert [depth.error > 0 for depth in location.depths] == [False] * 8 + [True] * 8
    assert location.plot().axes[0].get_xticklabels()[8].get_text() == "product2"


def test_a_step_is_compared_with_the_graph_before_it():
    session = open_session(build_stack())
    session.apply(S.set_constant("b0", np.zeros(48, "f")))
    inserted = session.preview(S.insert_node("v6", "Neg"))
    assert inserted.locate().op_type == inserted.parity().locate().op_type == "Neg"
    assert session.preview(S.fuse_linear()).locate() is None
    assert session.preview(S.rename({"x": "in", "y": "out", "v3": "hidden"})).locate() is None
    session.apply(inserted)
    assert session.parity().locate().node == session.inspect().locate().node == "bias0"


def test_a_node_without_a_name_goes_by_its_output_and_a_changed_shape_is_found():
    text = "g (float[n, 48] x) => (float[] y) { a = Abs(x) b = ReduceMax(a, axes) c = Neg(b) y = Exp(c) }"
    location = open_session(parse(text, axes=[0])).parity(x=X, reference=parse(text, axes=[1])).locate()
    assert location.node == "b"
    assert location.view().selection.op_type == "ReduceMax"


def test_a_fault_before_an_attention_mask_is_not_hidden_by_it():
    text = """g (float[n, 48] x) => (float[n, 48] y) {
        [scale] a = Mul(x, factor) b = Add(a, mask) y = Softmax(b)
    }"""
    mask = np.where(np.arange(48) < 9, 0, np.finfo("f").min).astype("f")
    ours, theirs = (parse(text, factor=np.float32(factor), mask=mask) for factor in (1.01, 1))
    assert open_session(ours).parity(x=X, reference=theirs).locate().node == "scale"


NAN = """g (float[n, 48] x) => (float[n, 48] y) {
    [masking] masked = Add(x, mask)
    [softmax] weights = Softmax(masked)
    [shift] shifted = Sub(weights, offset)
    [trouble] bad = %s(shifted)
    [after] y = %s(bad)
}"""
MASK = np.where(np.arange(48) < 9, 0, -np.inf).astype("f")


@pytest.mark.parametrize(
    ("op_type", "offset", "after", "words"),
    [
        ("Sqrt", 0.1, "Neg", "gives NaN, which reaches the outputs"),
        ("Exp", -200, "Sin", "gives infinity, which reaches the outputs"),
        ("Exp", -200, "Reciprocal", "gives infinity, though the outputs are finite"),
    ],
)
def test_the_first_nan_is_found_with_no_reference_and_where_both_sides_have_it(op_type, offset, after, words):
    model = parse(NAN % (op_type, after), mask=MASK, offset=np.float32(offset))
    session = open_session(model)
    for location in (session.inspect(x=X).locate(), session.parity(x=X, reference=model).locate()):
        assert location.node == location.first_nan == "trouble"
        assert words in repr(location)
        assert not np.isfinite(location.view().numbers["bad"]).all()
    assert open_session(parse(NAN % (op_type, after), mask=MASK, offset=np.float32(-1))).inspect(x=X).locate() is None


def test_a_departure_that_leads_to_a_nan_names_both():
    ours, theirs = (parse(NAN % ("Sqrt", "Neg"), mask=MASK, offset=np.float32(each)) for each in (0.1, 0))
    location = open_session(ours).parity(x=X, reference=theirs).locate()
    assert (location.node, location.first_nan) == ("shift", "trouble")


def test_a_nan_in_a_weight_is_blamed_on_it():
    location = open_session(build_stack(w1=lambda w: np.where(w > 0.3, np.nan, w))).inspect().locate()
    assert location.node == "product1"
    assert "It reads w1, which holds NaN." in repr(location)


def test_an_overflow_in_float16_is_found_and_not_the_first_rounding():
    session = open_session(build_stack(w2=lambda w: w * 1e5, activations={2: "Abs"}))
    step = session.preview(S.to_float16(overflow="convert"))
    assert step.locate(x=X).node == "product2"


@pytest.mark.parametrize("module", ["model.layers.0.mlp.down_proj", "model.layers.1.self_attn.o_proj"])
def test_a_fault_is_found_between_a_fused_file_and_a_plain_one_with_no_common_names(module, tmp_path):
    _, session = exported("llama")
    plain = session.save(tmp_path / "plain.onnx")
    for surgery in (S.fuse_activations(), S.fuse_norms(), S.pack_qkv(), S.group_query_attention()):
        session.apply(surgery)
    (weight,) = (name for name in session.bundle["decoder"].graph.initializers if name.startswith(module))
    session.apply(S.set_constant(weight, session.inspect()[weight] * 1.01))
    fused = onnx.load(session.save(tmp_path / "fused.onnx"))
    kept = {each.name for each in (*fused.graph.input, *fused.graph.output, *fused.graph.initializer)} | {""}
    for node in fused.graph.node:
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"{name}'" for name in names]
    assert open_session(fused).parity(reference=plain).locate().module == module


def test_a_cut_graph_is_compared_with_the_same_piece_of_the_reference():
    session = open_session(build_stack())
    session.apply(S.cut(inputs=["v3"], outputs=["v11"]))
    assert session.inspect().locate() is None
    session.apply(S.set_constant("b2", np.zeros(48, "f")))
    assert session.inspect().locate().node == session.parity().locate().node == "bias2"


def test_an_output_that_is_a_constant_departs_too():
    text = "g (float[n, 48] x) => (float[n, 48] y, float z) { y = Abs(x) [fixed] z = Constant<value_float = %s>() }"
    assert open_session(parse(text % 1.0)).parity(reference=parse(text % 2.0)).locate().node == "fixed"


def test_a_step_that_is_wrong_only_on_negative_inputs_is_located():
    session = open_session(parse("g (float[N, 8] x) => (float[N, 8] y) { [gate] h = Relu(x) [last] y = Tanh(h) }"))
    step = session.preview(S.remove_node("gate"))
    assert step.locate().node == "last"
    assert step.locate(x=np.ones((1, 8), "f")) is None


def test_the_rounding_of_an_output_that_is_cast_to_float16_is_no_departure():
    assert open_session(build_stack()).preview(S.cast_ports({"y": "float16"})).locate() is None
