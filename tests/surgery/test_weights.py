from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nbtools as nb
from nbtools import surgery as S
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from tests.models import exported

TABLE = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)


def described(name, *shape, dtype=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def loaded(graph, folder):
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), folder / "g.onnx")
    return nb.load(folder / "g.onnx")


def test_a_copy_and_a_transposed_copy_become_one_weight(tmp_path):
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "head"], ["logits"]),
        helper.make_node("MatMul", ["logits", "copy"], ["again"]),
        helper.make_node("MatMul", ["logits", "near_copy"], ["other"]),
    ]
    near_copy = TABLE.copy()
    near_copy[17, 3] += 1e-3
    arrays = {"head": TABLE.T, "copy": TABLE, "table": TABLE, "near_copy": near_copy}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    inputs, outputs = (
        [described("ids", "n", dtype=onnx.TensorProto.INT64)],
        [described(name, "n", 16) for name in ("again", "other")],
    )
    session = loaded(helper.make_graph(nodes, "tied", inputs, outputs, weights), tmp_path)
    step = session.apply(S.share_weights())
    assert (step.matched, set(session.bundle["model"].graph.initializers)) == (2, {"table", "near_copy"})
    assert step.parity().finding == "rounding"


def test_copies_in_two_parts_are_saved_once_again(tmp_path):
    @define_whole("exact")
    def unshare(editor):
        draft = Draft(editor.bundle, "decoder")
        draft.set_weight("shared.weight", draft.weight("shared.weight"))
        editor.bundle = replace(editor.bundle, parts={**editor.bundle, "decoder": draft.model})

    def saved_bytes():
        return next(session.save(tmp_path).glob("*.data")).stat().st_size

    _, session = exported("t5")
    once = saved_bytes()
    session.apply(unshare())
    assert saved_bytes() - once == session.sizes().wasted_bytes == 259 * 32 * 4
    step = session.apply(S.share_weights())
    assert (step.matched, step.diff.bytes_before - step.diff.bytes_after) == (1, 259 * 32 * 4)
    assert (saved_bytes(), session.sizes().wasted_bytes) == (once, 0)


@pytest.mark.parametrize("flag", [True, False])
def test_the_branches_of_an_if_come_to_read_one_weight_outside(flag, tmp_path):
    def branch(name, op_type, as_constant):
        weight = numpy_helper.from_array(TABLE, f"{name}_weight")
        nodes = [helper.make_node("Constant", [], [weight.name], value=weight)] * as_constant
        nodes.append(helper.make_node(op_type, ["x", weight.name], [name]))
        return helper.make_graph(nodes, name, [], [described(name, 40, 16)], [] if as_constant else [weight])

    choice = helper.make_node(
        "If", ["flag"], ["y"], then_branch=branch("a", "Add", False), else_branch=branch("b", "Mul", True)
    )
    inputs = [described("flag", dtype=onnx.TensorProto.BOOL), described("x", 40, 16)]
    session = loaded(helper.make_graph([choice], "either", inputs, [described("y", 40, 16)]), tmp_path)
    step = session.apply(S.hoist_weights())
    assert (step.matched, len(session.bundle["model"].graph.initializers)) == (2, 1)
    assert session.sizes().total_bytes == TABLE.nbytes
    np.testing.assert_array_equal(session.run(flag=flag, x=TABLE)["y"], TABLE + TABLE if flag else TABLE * TABLE)


def test_a_weight_that_two_parts_change_alike_stays_one_array():
    @S.define(promise="lossy")
    def halve(draft):
        draft.set_weight("shared.weight", draft.weight("shared.weight") / 2)

    _, session = exported("t5")
    assert session.apply(halve()).matched == 2
    assert session.sizes().wasted_bytes == 0
