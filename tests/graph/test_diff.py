import copy
import gc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from nbtools.graph.diff import compare
from nbtools.graph.snapshot import snapshot
from tests.graph.specimens import (
    Builder,
    diff_of,
    disguised,
    fast_gelu,
    gelu,
    nodes,
    parsed,
    story,
    transformer,
)

pytestmark = pytest.mark.quick


def test_names_and_node_order_do_not_count():
    diff = diff_of(transformer(), disguised(transformer(modules=False)))
    assert not diff
    assert diff.groups == []


def test_a_fusion_is_one_group_with_a_change_for_each_block():
    before, after = transformer(), transformer(activation=fast_gelu)
    after.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    diff = diff_of(before, after)
    (group,) = diff.groups
    assert str(group) == "8 nodes -> FastGelu, in h.*.act, x4"
    assert [change.module for change in group.changes] == ["h.0.act", "h.1.act", "h.2.act", "h.3.act"]
    assert {node.graph for change in group.changes for node in change.removed} == {diff.before["model"].graph}
    assert {node.graph for change in group.changes for node in change.added} == {diff.after["model"].graph}
    assert diff.nodes_before - diff.nodes_after == 4 * 7
    assert diff.bytes_before - diff.bytes_after == 4 * 5 * 4


def test_rewrites_that_touch_each_other_stay_apart():
    """The residual sums form one chain through all the blocks, and fusing the norms replaces every link of it."""
    before, after = (disguised(transformer(modules=False, fuse_norms=fused)) for fused in (False, True))
    assert story(before, after) == ["Add, LayerNormalization -> SkipLayerNormalization, x4"]


def test_a_fused_norm_is_placed_by_its_weights_and_not_by_the_residual_add():
    assert [group.module for group in diff_of(transformer(), transformer(fuse_norms=True)).groups] == ["h.*.norm"]


def test_rewrites_are_cut_where_both_sides_apply_the_same_matrix():
    def mlp(activation, project):
        op, x = Builder(), "x"
        for index in range(3):
            x = project(op, activation(op, x), SMALL + index)
        return op.model(x)

    before = mlp(gelu, lambda op, x, weight: op("Gemm", op("Flatten", x), weight))
    after = mlp(fast_gelu, lambda op, x, weight: op("MatMul", x, weight))
    assert story(before, after) == ["8 nodes -> FastGelu, x3", "Flatten, Gemm -> MatMul, x3"]


def test_a_folded_weight_marks_its_reader_and_says_what_it_became():
    op = Builder()
    (change,) = diff_of(op.model(op("MatMul", "x", op("Transpose", SMALL[:4]))), linear(SMALL[:4].T)).changes
    assert [old.op_type for old, _ in change.changed] == ["MatMul"]
    assert "weights: float32[4, 5] -> float32[5, 4]" in change.details


def chain(activation, length):
    op, x = Builder(), "x"
    for _ in range(length):
        x = activation(op, op("Softmax", x))
    return op.model(x)


def test_a_deep_chain_with_no_weights_to_go_by():
    assert story(chain(gelu, 300), chain(fast_gelu, 300)) == ["8 nodes -> FastGelu, x300"]


def test_a_dropped_block_does_not_shift_the_blocks_after_it():
    diff = diff_of(transformer(range(5), modules=False), transformer([0, 1, 3, 4], modules=False))
    (group,) = diff.groups
    assert group.summary.startswith("18 nodes") and group.summary.endswith("removed")
    assert not any(change.added or change.changed for change in diff.changes)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("y = Relu(x)", "y = Tanh(x)", "Relu -> Tanh"),
        ("y = Elu(x)", "y = Elu<alpha=0.5>(x)", "Elu: alpha default -> 0.5"),
        ("y = Cast<to=1>(x)", "y = Cast<to=10>(x)", "Cast: to float32 -> float16"),
        ("a = Relu(x) y = Sub(a, x)", "a = Relu(x) y = Sub(x, a)", "Sub: input 0 and input 1 swapped"),
        ("a = Relu(x) y = Sub(a, a)", "a = Relu(x) y = Sub(a, x)", "Sub: input 1 rewired from Relu to input x"),
        ("a = Relu(x) y = Clip(a)", "a = Relu(x) y = Clip(a, x)", "Clip: input 1 added, reading input x"),
        (
            "a, b = Split(x) y = Neg(a)",
            "a, b = Split(x) y = Neg(b)",
            "Neg: input 0 rewired from Split to Split (output 1)",
        ),
        ("a, b = Split(x) y = Neg(a)", "a, b, c = Split(x) y = Neg(a)", "Split: output count 2 -> 3"),
        ("a = Relu(x) y = Neg(a)", "y = Neg(x)", "Relu removed"),
        ("y = Neg(x)", "unused = Relu(x) y = Neg(x)", "Relu added"),
        ("a = Abs(x) b = Relu(a) y = Sub(b, a)", "a = Abs(x) y = Sub(x, a)", "Relu removed, Sub rewired"),
        (
            "a = Abs(x) b = Relu(a) y = Sub(b, a)",
            "a = Abs(x) b = Tanh(x) y = Sub(b, a)",
            "Relu -> Tanh, with other inputs",
        ),
        (
            "c = Constant<value_float=0.0>() y = Div(x, c)",
            "c = Constant<value_float=-0.0>() y = Div(x, c)",
            "Div: constant 0.0 -> -0.0",
        ),
        (
            "c = Constant<value_float=2.0>() y = Pow(x, c)",
            "c = Constant<value_int=2>() y = Pow(x, c)",
            "Pow: constant float32 2.0 -> int64 2",
        ),
        (
            "c = Constant<value_float=2.0>() d = Exp(c) y = Mul(x, d)",
            "d = Constant<value_float=7.389>() y = Mul(x, d)",
            "Exp removed, folded into a constant",
        ),
        ("y = Relu(x)", "y = custom.Relu(x)", "Relu -> custom.Relu"),
    ],
)
def test_how_a_small_change_reads(before, after, expected):
    assert story(parsed(f"{{ {before} }}"), parsed(f"{{ {after} }}")) == [expected]


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("(float[2] x, float[2] z) => (float[2] b, float[2] a)", "outputs reordered"),
        ("(float[2] z, float[2] x) => (float[2] a, float[2] b)", "inputs reordered"),
        ("(float[n] x, float[2] z) => (float[2] a, float[2] b)", "input x: float32[2] -> float32[n]"),
        ("(float[2] x, float[2] z) => (double[2] a, float[2] b)", "output a: float32[2] -> float64[2]"),
        ("(float[2] x, float[2] z) => (float[2] a)", "output b removed"),
        ("(float[2] x, float[2] z, bool flag) => (float[2] a, float[2] b)", "input flag added, bool[]"),
    ],
)
def test_the_interface_counts(signature, expected):
    body = "{ a = Relu(x) b = Sub(a, z) }"
    assert story(parsed(body, "(float[2] x, float[2] z) => (float[2] a, float[2] b)"), parsed(body, signature)) == [
        expected
    ]


def test_a_renamed_input_is_one_entry_and_marks_no_node():
    after = parsed("{ a = Relu(ids) y = Sub(a, ids) }", "(float[2] ids) => (float[2] y)")
    assert story(parsed("{ a = Relu(x) y = Sub(a, x) }"), after) == ["input x: renamed to ids"]


def test_the_inputs_and_outputs_of_repeated_blocks_fold():
    outputs = ", ".join(f'float[2] "present.{index}"' for index in range(3))
    body = "{ y = Relu(x) " + " ".join(f'"present.{index}" = Neg(y)' for index in range(3)) + " }"
    after = parsed(body, f"(float[2] x) => (float[2] y, {outputs})")
    assert story(parsed(body), after) == ["output present.* added, float32[2], x3"]


def test_the_opset_counts():
    assert story(parsed("{ y = Relu(x) }", opset=18), parsed("{ y = Relu(x) }", opset=23)) == ["opset 18 -> 23"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = Softmax(x)", "y = Softmax<axis=-1>(x)"),
        ("y = Clip(x)", 'y = Clip(x, "", "")'),
        ("y = Elu<alpha=nan>(x)", "y = Elu<alpha=nan>(x)"),
        ("c = Constant<value_float=nan>() y = Add(x, c)", "c = Constant<value=float {nan}>() y = Add(x, c)"),
    ],
)
def test_two_spellings_of_one_graph_are_equal(before, after):
    assert not diff_of(parsed(f"{{ {before} }}"), parsed(f"{{ {after} }}"))


def test_a_float_attribute_equals_itself_after_saving():
    model = ir.from_proto(parsed("{ y = Elu(x) }"))
    model.graph[0].attributes["alpha"] = ir.AttrFloat32("alpha", 0.1)
    assert not compare({"model": model}, {"model": ir.from_proto(ir.to_proto(model))})


def linear(*weights):
    op, x = Builder(), "x"
    for weight in weights:
        x = op("MatMul", x, weight)
    return op.model(x)


LARGE = np.random.default_rng(0).normal(size=(1500, 1000)).astype(np.float32)


@pytest.mark.parametrize("index", [0, 1, 777_777, 1_200_001, LARGE.size - 1])
def test_one_element_of_a_large_weight(index):
    edited = LARGE.copy()
    edited.flat[index] += 0.25
    (group,) = diff_of(linear(LARGE), linear(edited)).groups
    assert group.summary.startswith("MatMul: weight changed (1 of 1,500,000 values, by up to 0.25, ")
    assert group.changes[0].delta.relative == pytest.approx(0.25 / np.linalg.norm(LARGE), rel=1e-3)


SMALL = np.arange(25, dtype=np.float32).reshape(5, 5)


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (SMALL * 1.5, "weight changed (24 of 25 values, by up to 12, 50% in norm)"),
        (np.where(SMALL == 3, np.nan, SMALL), "weight changed (1 of 25 values, 1 to or from NaN or infinity)"),
        (SMALL.T, "weight transposed (20 of 25 values, by up to 16, 57.1% in norm)"),
        (SMALL.astype(np.float16), "weight float32 -> float16 (same values)"),
        (SMALL.astype(np.int8), "weight float32 -> int8"),
        (SMALL[None], "weight reshaped from [5, 5] to [1, 5, 5]"),
        (SMALL[:4], "weight float32[5, 5] -> float32[4, 5]"),
    ],
)
def test_a_weight_says_how_it_changed(weight, expected):
    assert diff_of(linear(SMALL), linear(weight)).groups[0].summary == f"MatMul: {expected}"


def test_a_shared_weight_is_one_change_that_marks_each_reader():
    def tied(weight):
        op = Builder()
        table = op.constant(weight)
        return op.model(op("MatMul", op("Gather", table, "x"), table))

    (change,) = diff_of(tied(SMALL), tied(SMALL + 1)).changes
    assert [old.op_type for old, _ in change.changed] == ["Gather", "MatMul"]


def test_how_weights_are_stored_counts():
    twice, once, unused = linear(SMALL, SMALL), linear(SMALL, SMALL), linear(SMALL, SMALL)
    once.graph.node[1].input[1] = once.graph.initializer[0].name
    del once.graph.initializer[1]
    unused.graph.initializer.append(numpy_helper.from_array(SMALL + 1, "spare"))
    assert story(twice, once) == ["weight float32[5, 5] of 100 B stored 1 time instead of 2"]
    assert story(twice, unused) == ["unused weight float32[5, 5] of 100 B added"]


def test_weights_that_snapshots_share_are_not_read():
    class Counting(ir.Tensor):
        def numpy(self):
            reads.append(self)
            return super().numpy()

    reads, model = [], ir.from_proto(linear(SMALL))
    # A terabyte of weights, if anything were to go through them.
    endless = np.broadcast_to(np.float32(1), (500_000, 500_000))
    model.graph[0].inputs[1].const_value = Counting(endless)
    edited = snapshot(model)
    edited.graph[0].op_type = "Gemm"
    assert [group.summary for group in compare({"model": model}, {"model": edited}).groups] == ["MatMul -> Gemm"]
    assert len(reads) == 1


def test_shape_computations_are_counted_and_listed_only_when_they_are_all_there_is():
    computed = "s = Shape(x) t = Abs(s) r = Reshape(x, t)"
    folded = "t = Constant<value_ints=[2]>() r = Reshape(x, t)"
    before = parsed(f"{{ {computed} y = Relu(r) }}")
    diff = diff_of(before, parsed(f"{{ {folded} y = Tanh(r) }}"))
    assert [group.summary for group in diff.groups] == ["Relu -> Tanh"]
    assert [node.op_type for change in diff.unlisted for node in change.removed] == ["Shape", "Abs"]
    assert story(before, parsed(f"{{ {folded} y = Relu(r) }}")) == ["Shape, Abs removed, folded into a constant"]


def test_an_edit_inside_a_shape_computation_is_listed_beside_other_changes():
    after = transformer(activation=fast_gelu)
    index = nodes(after, "Gather")[0].input[1]
    next(tensor for tensor in after.graph.initializer if tensor.name == index).raw_data = np.int64(1).tobytes()
    assert [group.summary for group in diff_of(transformer(), after).groups] == [
        "Gather: constant 0 -> 1",
        "8 nodes -> FastGelu",
    ]


def test_changes_in_subgraphs_and_functions_say_where():
    after = transformer()
    nodes(after, "Elu")[0].attribute[0].f = 0.5
    nodes(after, "Sub")[-1].op_type = "Add"
    assert set(story(transformer(), after)) == {
        "Elu: alpha 0.7 -> 0.5, in function local.Gate",
        "Sub -> Add, in then_branch > body",
    }


def test_branches_that_trade_places():
    after = transformer()
    first, second = nodes(after, "If")[0].attribute
    first.name, second.name = second.name, first.name
    assert {change.scope for change in diff_of(transformer(), after).changes} >= {"then_branch", "else_branch"}


def test_a_function_default_and_a_new_function_count():
    before, after = transformer(), transformer()
    after.functions[0].attribute_proto.append(helper.make_attribute("gain", 2.0))
    assert story(before, after) == ["function local.Gate: gain changed"]
    after = copy.deepcopy(before)
    after.functions.append(before.functions[0])
    after.functions[1].name = "Spare"
    assert [group.summary for group in diff_of(before, after).groups] == ["function local.Spare added"]


def test_parts():
    relu, tanh = (ir.from_proto(parsed(f"{{ y = {op}(x) }}")) for op in ("Relu", "Tanh"))
    assert not compare({"model": relu}, {"decoder": snapshot(relu)})
    diff = compare({"encoder": relu, "decoder": relu}, {"decoder": tanh, "search": tanh})
    assert [(group.part, group.summary) for group in diff.groups] == [
        ("encoder", "graph encoder removed, 1 node"),
        ("decoder", "Relu -> Tanh"),
        ("search", "graph search added, 1 node"),
    ]


def test_comparing_leaves_everything_as_it_was():
    models = [ir.from_proto(disguised(transformer(activation=activation))) for activation in (gelu, fast_gelu)]
    saved = [ir.to_proto(model).SerializeToString() for model in models]
    str(compare({"model": models[0]}, {"model": models[1]}))
    assert [ir.to_proto(model).SerializeToString() for model in models] == saved
    assert gc.isenabled()


@pytest.mark.parametrize("broken", ["a = Relu(y) y = Neg(a)", "a = Relu(missing) y = Neg(a)"])
def test_a_graph_that_cannot_run_still_compares(broken):
    (entry,) = story(parsed("{ a = Relu(x) y = Neg(a) }"), parsed(f"{{ {broken} }}"))
    assert "Relu" in entry


def test_text_weights():
    words = [onnx.numpy_helper.to_array(helper.make_tensor("", 8, [20], [text] * 20)) for text in (b"cat", b"dog")]
    assert not diff_of(linear(words[0]), linear(words[0]))
    assert diff_of(linear(words[0]), linear(words[1])).groups[0].summary == "MatMul: weight changed"
