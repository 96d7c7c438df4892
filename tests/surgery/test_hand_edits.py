"""The interface edits and hand edits on files from other tools. Plain ONNX Runtime and NumPy are the oracles."""

import json
import random
import re

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.surgery.small_files import BRANCHES, MLP, W, X, run_plain, serialize

pytestmark = pytest.mark.quick


def softmax(array, axis=-1):
    return np.exp(array) / np.exp(array).sum(axis, keepdims=True)


def leaky(array, alpha=0.1):
    return np.where(array > 0, array, alpha * array)


H = X @ W + [1, -1, 0]
EDITS = {
    "attribute": (S.set_attribute("act", "alpha", 0.5), softmax(leaky(H, 0.5))),
    "default": (S.set_attribute("act", "alpha", None), softmax(leaky(H, 0.01))),
    "by output": (S.set_attribute("y", "axis", np.int64(0)), softmax(leaky(H), 0)),
    "array": (S.set_constant("w", W * 2), softmax(leaky(X @ W * 2 + [1, -1, 0]))),
    "fill": (S.set_constant("b", 0), softmax(leaky(X @ W))),
    "infinity": (S.set_constant("b", [0, 0, -np.inf]), softmax(leaky(X @ W + [0, 0, -np.inf]))),
    "remove": (S.remove_node("act"), softmax(H)),
    "remove with a weight": (S.remove_node("bias"), softmax(leaky(X @ W))),
    "remove the last": (S.remove_node("last"), leaky(H)),
    "insert": (S.insert_node("h", "Clip", [None, 0.5]), softmax(leaky(np.minimum(H, 0.5)))),
    "insert at the input": (S.insert_node("x", "Mul", ["x"]), softmax(leaky(X**2 @ W + [1, -1, 0]))),
    "insert at the output": (S.insert_node("last", "Pow", [2]), softmax(leaky(H)) ** 2),
    "rewire": (S.rewire("last", 0, "p"), softmax(X @ W)),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_hand_edit_computes_what_it_says_fails_parity_and_replays(name, open_text, tmp_path):
    surgery, expected = EDITS[name]
    session = open_text(MLP)
    before = serialize(session)
    step = session.preview(surgery)
    assert (step.matched, bool(step.diff), serialize(session)) == (1, True, before)
    session.apply(step)
    np.testing.assert_allclose(run_plain(session, x=X)["y"], expected, atol=1e-6)
    assert session.parity().finding == "broken"
    assert f"step 1, {surgery.name}" in session.parity().verdict
    session.recipe.save(tmp_path / "recipe.json")
    json.loads((tmp_path / "recipe.json").read_text(), parse_constant=pytest.fail)
    other = open_text(MLP)
    other.replay(tmp_path / "recipe.json")
    assert serialize(other) == serialize(session)
    session.undo()
    assert serialize(session) == before


def test_a_hand_edit_that_keeps_the_numbers_passes(open_text):
    session = open_text(MLP)
    session.apply(S.insert_node("h", "Identity"))
    session.apply(S.set_attribute("last", "axis", 1))
    assert session.parity().finding == "rounding"


REFUSALS = [
    (S.rewire("bias", 0, "a"), "cycle"),
    (S.rewire("act", 0, "a"), "cycle"),
    (S.insert_node("p", "Add", ["a"]), "cycle"),
    (S.rewire("bias", 1, "x"), "the Add 'bias' would not be valid.*Incompatible dimensions"),
    (S.rewire("bias", 2, "x"), "no input 2.*from 0 to 1"),
    (S.rewire("bias", -1, "x"), "no input -1.*from 0 to 1"),
    (S.insert_node("p", "Clip", max=6), "max is input 2 of Clip"),
    (S.insert_node("p", "Elu", attributes={"alpha": 1}), "each attribute by keyword"),
    (S.rewire("bias", 1, None), "the Add 'bias' would not be valid"),
    (S.rewire("bais", 0, "x"), "Did you mean 'bias'"),
    (S.insert_node("p", "Cast", to=np.int64), "the Add 'bias' would not be valid"),
    (S.insert_node("p", "Cast"), "needs the attribute to"),
    (S.insert_node("p", "Rleu"), "Did you mean 'Relu'"),
    (S.insert_node("p", "Add"), "Its inputs are: A, B"),
    (S.insert_node("p", "Add", 1), "takes a list"),
    (S.insert_node("p", "Gelu"), r"convert_opset\(20\)"),
    (S.insert_node("p", "Elu", alfa=1), "Did you mean 'alpha'"),
    (S.insert_node("w", "Reshape", [[5, 3]]), "12 elements"),
    (S.set_attribute("act", "beta", 1), "Unknown LeakyRelu attribute 'beta'"),
    (S.set_attribute("act", "alpha", [1, 2]), "is a number"),
    (S.set_attribute("last", "axis", 0.5), "0.5 would change"),
    (S.set_attribute("last", "axis", 7), "axis"),
    (S.set_constant("w", np.ones((5, 3))), "the MatMul 'product' would not be valid"),
    (S.set_constant("b", 1e40), "must be float32"),
    (S.set_constant("b", "one"), "number"),
    (S.set_constant("h", 1), "Unknown constant 'h'"),
    (S.remove_node("product"), "the Add 'bias' would not be valid"),
    (S.rename({"x": "h"}), "Another value is called 'h'"),
    (S.rename({"x": "z", "y": "z"}), "Two values would be called 'z'"),
    (S.rename({"x": ""}), "printable"),
    (S.rename({"act": "last"}), "Another node is called 'last'"),
    (S.cast_ports({"h": "float16"}), "Unknown input or output 'h'"),
    (S.cast_ports({"x": "string"}), "cannot exchange string"),
    (S.cut(outputs=[]), "needs an output"),
    (S.cut(["a"], ["h"]), "also depend on 'x'"),
    (S.cut(["h"], ["h"]), "both an input and an output"),
    (S.cut(["p", "h"]), "No output depends on 'p'"),
    (S.cut(part="encoder"), "Unknown part"),
]


@pytest.mark.parametrize(("surgery", "reason"), REFUSALS, ids=[str(each.recipe_step) for each, _ in REFUSALS])
def test_an_edit_that_would_make_an_invalid_graph_is_refused_with_the_reason(surgery, reason, open_text):
    session = open_text(MLP)
    before = serialize(session)
    with pytest.raises(nb.Error, match=reason):
        session.apply(surgery)
    assert (serialize(session), len(session.history)) == (before, 0)


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), "FLOAT16", ir.DataType.FLOAT16, 10, "fp16"])
def test_a_dtype_may_be_written_in_any_usual_way(dtype):
    assert S.cast_ports({"x": dtype}).parameters == {"dtypes": {"x": "float16"}}


def test_a_large_array_survives_a_saved_folder_and_is_abbreviated_in_the_history(open_text, tmp_path):
    def add_weight(model):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((4, 800_000), np.float32), "w"))

    text = "(float[N, 4] x) => (float[N, 800000] y) { y = MatMul(x, w) }"
    session, new = open_text(text, change=add_weight), np.random.default_rng(0).random((4, 800_000), np.float32)
    session.apply(S.set_constant("w", new))
    assert len(str(session.history)) < 500
    other = open_text(text, change=add_weight)
    other.replay(nb.load(session.save(tmp_path / "saved")).recipe)
    np.testing.assert_array_equal(other.bundle["model"].graph.initializers["w"].const_value.numpy(), new)


def test_an_output_follows_the_edit_of_its_own_node_with_a_note(open_text):
    session = open_text(MLP)
    step = session.apply(S.insert_node("y", "ArgMax", axis=-1, keepdims=False))
    assert step.notes == ["This changes the output 'y' from float32[N, 3] to int64[N]."]
    np.testing.assert_array_equal(run_plain(session, x=X)["y"], H.argmax(-1))
    assert not session.parity()


def test_an_edit_further_up_may_not_change_the_type_of_an_output(open_text):
    with pytest.raises(nb.Error, match=r"type of the output 'y'.*cast_ports"):
        open_text(MLP).apply(S.insert_node("a", "Cast", to="float64"))


def test_stale_shapes_behind_a_changed_constant_are_inferred_anew(open_text):
    session = open_text(
        """(float[3, 4] x) => (int64[2] y) <float[2, 6] r> {
        [target] s = Constant<value_ints = [2, 6]>() r = Reshape(x, s) y = Shape(r) }"""
    )
    session.apply(S.set_constant("target", [6, 2]))
    assert run_plain(session, x=X)["y"].tolist() == [6, 2]
    with pytest.raises(nb.Error, match="would change"):
        session.apply(S.set_constant("s", [1.5, 8]))


def test_unnamed_nodes_go_by_their_label_in_the_view_and_namesakes_by_their_outputs(open_text):
    def name_alike(model):
        model.graph.node[0].name = model.graph.node[1].name = "same"

    text = "(float[3, 4] x) => (float[3, 4] y) { a = Neg(x) b = Relu(a) y = Exp(b) }"
    session = open_text(text, change=name_alike)
    with pytest.raises(nb.Error, match=r"2 nodes are called 'same'.*'a', 'b'"):
        session.apply(S.remove_node("same"))
    for name, expected in (("b", np.exp(-X)), ("Exp #2", np.maximum(-X, 0))):
        session.apply(S.remove_node(name))
        np.testing.assert_allclose(run_plain(session, x=X)["y"], expected, rtol=1e-6)
        session.undo()


def test_a_node_whose_other_output_is_needed_is_not_removed(open_text):
    session = open_text("(float[3, 4] x) => (float[3, 2] y, float[3, 2] z) { y, z = Split<axis=1, num_outputs=2>(x) }")
    with pytest.raises(nb.Error, match="nothing would compute its output 'z'"):
        session.apply(S.remove_node("y"))
    session.apply(S.cut(outputs=["z"]))
    np.testing.assert_array_equal(run_plain(session, x=X)["z"], X[:, 2:])


def test_edits_reach_into_branches_and_respect_their_scope(open_text):
    session, flag = open_text(BRANCHES), np.array(True)
    with pytest.raises(nb.Error, match="inside a branch"):
        session.apply(S.rewire("y", 1, "e"))
    with pytest.raises(nb.Error, match="cycle"):
        session.apply(S.rewire("e", 0, "y"))
    with pytest.raises(nb.Error, match="inside a branch"):
        session.apply(S.cut(outputs=["e"]))
    with pytest.raises(nb.Error, match="also depend on 'x'"):
        session.apply(S.cut(["flag"], ["r"]))
    for surgery in (S.insert_node("h", "Sqrt"), S.remove_node("t"), S.insert_node("t", "Add", ["n"])):
        session.apply(surgery)
    session.apply(S.rename({"n": "negated"}))
    session.apply(S.convert_opset(13))
    expected = np.exp(np.sqrt(np.maximum(X, 0))) - 2 * X
    np.testing.assert_allclose(run_plain(session, x=X, flag=flag)["y"], expected, rtol=1e-5)


def test_a_cut_behind_a_loop_finds_the_rank_by_a_run(open_text):
    session = open_text(
        """(float[3, 4] x) => (float[3, 4] y) <int64 n = {2}, bool t = {1}> {
        r = Loop(n, t, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] e) { d = Identity(c) e = Neg(s) }>
        y = Relu(r) }"""
    )
    session.apply(S.cut(["r"]))
    np.testing.assert_array_equal(run_plain(session, r=X)["y"], np.maximum(X, 0))


def test_names_can_be_swapped_and_an_output_may_be_an_input(open_text):
    session = open_text("(float[3, 4] a, float[3, 4] b) => (float[3, 4] y, float[3, 4] a) { y = Sub(a, b) }")
    session.apply(S.rename({"a": "b", "b": "a"}))
    session.apply(S.cast_ports({"b": "float64"}))
    results = run_plain(session, b=X.astype(np.float64), a=X * 3)
    np.testing.assert_allclose(results["y"], -2 * X, rtol=1e-6)
    assert results["b"].dtype == np.float64
    assert session.parity().finding == "rounding"


def test_a_diff_shows_the_renaming_of_a_node_and_of_an_inner_value(open_text):
    session = open_text(MLP)
    changes = session.apply(S.rename({"h": "hidden", "act": "gate"})).diff.changes
    assert [each.summary for each in changes] == ["value h renamed to hidden", "node act renamed to gate"]
    assert not session.preview(S.rename({"x": "x"})).diff
    assert len(session.preview(S.rename({"w": "weight"})).diff.changes) == 1


def test_a_surgery_of_your_own_may_have_the_same_name(open_text):
    @S.define(promise="interface")
    def rename(draft, suffix):
        draft.graph.outputs[0].name += suffix

    session, other = open_text(MLP), open_text(MLP)
    session.apply(rename("_1"))
    session.apply(S.rename({"x": "features"}))
    other.replay(session.recipe)
    assert list(run_plain(other, features=X)) == ["y_1"]


def test_a_cast_and_its_reverse_leave_no_node(open_text):
    session = open_text(MLP)
    session.apply(S.cast_ports({"x": np.float16, "y": np.float16}))
    assert run_plain(session, x=X.astype(np.float16))["y"].dtype == np.float16
    session.apply(S.cast_ports({"x": np.float32, "y": np.float32}))
    assert not session.diff()


def test_ir_3_with_an_old_opset(open_text):
    text = "(float[3, 4] x, float[4] b) => (float[3, 4] y) <float[4] b = {1, 2, 3, 4}> { h = Add(x, b) y = Relu(h) }"
    session = open_text(text, opset=8, ir_version=3)
    for surgery in (S.set_constant("b", 1), S.insert_node("h", "Mul", [2]), S.rename({"b": "c"}), S.cut(["x"])):
        session.apply(surgery)
        run_plain(session, x=X)
    session.apply(S.convert_opset(17))
    np.testing.assert_allclose(run_plain(session, x=X)["y"], np.maximum(2 * X + 2, 0))


CONVERSIONS = [
    (11, 18, "h = Unsqueeze<axes = [0]>(x) s = Softmax<axis = 1>(h) y = ReduceSum<axes = [0], keepdims = 0>(s)"),
    (9, 21, "p = Pad<pads = [0, 1, 0, 0]>(x) y = Slice<starts = [0], ends = [4], axes = [1]>(p)"),
    (18, 12, "a = Constant<value_ints = [1]>() m = ReduceMean(x, a) y = Sub(x, m)"),
    (18, 12, "a, b, c = Split<axis = 0, num_outputs = 3>(x) y = Concat<axis = 0>(c, a, b)"),
    (18, 13, "s = Shape<start = -1>(x) f = Cast<to = 1>(s) y = Mul(x, f)"),
    (20, 13, 'y = Gelu<approximate = "tanh">(x)'),
    (18, 11, "y = Softmax<axis = 0>(x)"),
    (17, 14, "g = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>() y = LayerNormalization(x, g)"),
    (23, 17, "g = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>() y = RMSNormalization(x, g)"),
    (
        10,
        13,
        """k = Constant<value = float[2] {1, 2}>() r = Resize<mode = "linear">(x, k)
        s = Constant<value = int64[2] {0, 0}>() e = Constant<value = int64[2] {3, 4}>() y = Slice(r, s, e)""",
    ),
]


@pytest.mark.parametrize(("old", "new", "body"), CONVERSIONS, ids=[f"{old} to {new}" for old, new, _ in CONVERSIONS])
def test_convert_opset_keeps_the_numbers(old, new, body, open_text):
    session = open_text(f"(float[3, 4] x) => (float[3, 4] y) {{ {body} }}", opset=old)
    expected = run_plain(session, x=X)["y"]
    session.apply(S.convert_opset(new))
    assert session.bundle["model"].opset_imports[""] == new
    np.testing.assert_allclose(run_plain(session, x=X)["y"], expected, atol=1e-5)


def test_convert_opset_names_the_node_that_it_cannot_convert(open_text):
    session = open_text("(float[3, 4] x) => (float[3, 4] y) { [upper] y = Trilu(x) }")
    with pytest.raises(nb.Error, match="the Trilu 'upper' from opset 18 to 13: opset 13 has no Trilu"):
        session.apply(S.convert_opset(13))


def test_convert_opset_gives_only_opsets_that_load(open_text):
    session = open_text(MLP)
    try:
        session.apply(S.convert_opset(onnx.defs.onnx_opset_version()))
    except nb.Error as error:
        session.apply(S.convert_opset(int(re.search(r"loads no opset above (\d+)", str(error))[1])))
    np.testing.assert_allclose(run_plain(session, x=X)["y"], softmax(leaky(H)), atol=1e-6)


def test_convert_opset_spells_out_attention_unless_it_returns_masked_scores(open_text):
    text = """(float[1, 1, 3, 4] x) => (float[1, 1, 3, 4] y, float[1, 1, 3, 3] scores) {
        y, "", "", scores = Attention<is_causal = 1, qk_matmul_output_mode = MODE>(x, x, x) }"""
    with pytest.raises(nb.Error, match="returns the masked scores"):
        open_text(text.replace("MODE", "2"), opset=23).apply(S.convert_opset(18))
    session = open_text(text.replace("MODE", "3"), opset=23)
    session.apply(S.convert_opset(18))
    assert session.parity().finding == "rounding"


def test_two_attentions_that_are_spelled_out_may_differ_in_length(open_text):
    session = open_text(
        """(float[B, 2, S, 4] x, float[B, 2, T, 4] e) => (float[B, 2, S, 4] y) {
        h = Attention(x, x, x) y = Attention(h, e, e) }""",
        opset=23,
    )
    feeds = {"x": np.tile(X, (1, 2, 1, 1)), "e": np.tile(X, (1, 2, 2, 1))}
    expected = run_plain(session, **feeds)["y"]
    session.apply(S.convert_opset(17))
    assert b"unk__" not in serialize(session)
    np.testing.assert_allclose(run_plain(session, **feeds)["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "e = SequenceEmpty<dtype = 1>() s = SequenceInsert(e, x) h = SequenceAt(s, zero)",
        """e = SequenceConstruct(x) s = SequenceMap(e) <body = b (float[3, 4] i) => (float[3, 4] o) { o = Neg(i) }>
        h = SequenceAt(s, zero)""",
    ],
)
def test_the_type_of_a_position_or_a_shape_is_not_taken_for_that_of_the_data(body, open_text):
    session = open_text(
        f"""(float[3, 4] x) => (float[12] y) <int64 zero = {{0}}, int64[1] flat = {{12}}> {{
        {body} r = Reshape(h, flat) y = Neg(r) }}"""
    )
    expected = run_plain(session, x=X)["y"]
    for surgery in (S.convert_opset(21), S.insert_node("r", "Mul", [0.5]), S.cut(outputs=["r"])):
        step = session.preview(surgery)
    session.apply(step)
    np.testing.assert_array_equal(run_plain(session, x=X)["r"], -expected)


def test_an_exact_surgery_takes_a_file_whose_input_is_an_output_too(open_text):
    session = open_text("(float[3, 4] x) => (float[3, 4] y, float[3, 4] x) { h = Identity(x) y = Neg(h) }")
    for surgery in (S.convert_opset(13), S.remove_node("h"), S.simplify()):
        session.apply(surgery)
    results = run_plain(session, x=X)
    np.testing.assert_array_equal([results["x"], results["y"]], [X, -X])


UNARY = ["Relu", "Neg", "Softmax", "LeakyRelu", "Transpose", "Flatten", "ReduceMax", "Identity"]


def draw_graph(rng):
    """A small valid graph, as text, in which some nodes have no name and some values are outputs too."""
    values, lines = ["x", "k"], []
    for number in range(rng.randint(2, 6)):
        first, second, name = rng.choice(values), rng.choice(values), f"v{number}"
        branch = f"b{number} () => (float[4, 4] {name}_{{0}}) {{{{ {name}_{{0}} = Abs({{1}}) }}}}"
        call = rng.choice(
            [
                f"{rng.choice(UNARY[:5])}({first})",
                f"{rng.choice(['Add', 'Mul', 'MatMul'])}({first}, {second})",
                f"If(flag) <then_branch = {branch.format('t', first)}, else_branch = {branch.format('e', second)}>",
            ]
        )
        lines.append(f"{rng.choice(['', f'[n{number}]'])} {name} = {call}")
        values.append(name)
    outputs = ", ".join(f"float[4, 4] {name}" for name in sorted({values[-1], rng.choice([*values[2:], "x"])}))
    weight = f"float[4, 4] k = {{{', '.join(str(each / 8) for each in range(16))}}}"
    return f"(float[4, 4] x, bool flag) => ({outputs}) <{weight}> {{ {' '.join(lines)} }}"


def draw_edit(rng, model):
    nodes = list(model.graph.all_nodes())
    values = [value.name for value in (*model.graph.inputs, *(node.outputs[0] for node in nodes))] + ["k"]
    ports = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    node, value, other = rng.choice([each.outputs[0].name for each in nodes] or ["x"]), *rng.choices(values, k=2)
    return rng.choice(
        [
            S.rename({value: rng.choice([other, "new"]), other: rng.choice([value, "newer"])}),
            S.cast_ports({rng.choice(ports): rng.choice(["float16", "float64", "int32", "bool", "float32"])}),
            S.cut(rng.choice([None, [value], [value, "x", "flag"]]), rng.choice([None, [other]])),
            S.convert_opset(rng.randint(7, 24)),
            S.set_attribute(node, rng.choice(["axis", "alpha", "perm", "to"]), rng.choice([0, 7, 0.5, [0, 1], None])),
            S.set_constant("k", rng.choice([2, np.eye(4), np.ones((4, 1)), [1, 2, 3], np.nan])),
            S.remove_node(node),
            S.insert_node(value, rng.choice(UNARY)),
            S.insert_node(value, rng.choice(["Add", "Reshape", "Max"]), [rng.choice([other, 2, [2, 8]])]),
            S.rewire(node, rng.randint(0, 1), rng.choice([value, value, None])),
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_random_edits_are_refused_or_give_a_valid_file_that_replays(seed, open_text, tmp_path):
    rng, applied = random.Random(seed), 0
    for _ in range(12):
        text, opset = draw_graph(rng), rng.choice([11, 13, 18])
        session = open_text(text, opset)
        for _ in range(8):
            surgery = draw_edit(rng, session.bundle["model"])
            try:
                applied += session.apply(surgery).matched > 0
            except nb.Error as error:
                # The framework's last checks are for a user's own mistakes, which an interface edit cannot hold.
                faults = ["failed", "left the", *["leaves a broken"] * (surgery.promise == "interface")]
                assert not any(str(error).startswith(f"{surgery.name} {each}") for each in faults), text
                continue
            onnx.checker.check_model(serialize(session), full_check=True)
            ort.InferenceSession(serialize(session))
        session.recipe.save(tmp_path / "recipe.json", overwrite=True)
        other = open_text(text, opset)
        other.replay(tmp_path / "recipe.json")
        assert serialize(other) == serialize(session)
    assert applied > 20


@pytest.mark.parametrize(("bound", "is_harmless"), [(20.0, False), (float("inf"), True)])
def test_parity_reaches_a_bound_that_ordinary_inputs_stay_below(bound, is_harmless, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[N, 4] x) => (float[N, 4] y) { h = Relu(x)  y = Neg(h) }'
    ir.save(ir.from_onnx_text(text), tmp_path / "model.onnx")
    step = nb.load(tmp_path / "model.onnx").preview(S.insert_node("h", "Clip", [0.0, bound]))
    assert step.parity().ok == is_harmless
