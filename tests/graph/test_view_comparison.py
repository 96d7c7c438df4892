"""Which nodes a comparison marks, and where its two panes go."""

import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools.graph.diff import compare
from tests.graph.stacks import branching, node_named, stack

pytestmark = pytest.mark.quick


def comparison(before, after):
    return compare({"m": before}, {"m": after}).view()


def marks(view, pane):
    return {box.name: box.mark for box in view.scene(view.spot, pane).boxes if box.mark}


def names(view, pane):
    return {box.name for box in view.scene(view.spot, pane).boxes}


def test_it_opens_on_the_change_and_picking_moves_both_panes():
    view = comparison(stack(), stack(fused=True))
    assert marks(view, 0) == {f"model.h.0.mlp.act:{name}": "removed" for name in ("erf", "tanh", "gate")}
    assert marks(view, 1) == {"model.h.0.mlp.act:gelu": "added"}
    view.pick(0, 2)
    assert "model.h.2.mlp.act:erf" in marks(view, 0)
    assert "model.h.2.mlp.act:gelu" in marks(view, 1)
    assert [link.label for link in view.instance_links(view.spot)] == ["Previous", "3 of 3 places", "Next"]


def test_next_and_previous_go_through_every_repeat_of_every_entry():
    after = stack(fused=True)
    node_named(after, "head:project").op_type = "Gemm"
    view = comparison(stack(), after)
    places = [(entry, at) for entry, group in enumerate(view.diff.groups) for at in range(len(group.changes))]
    assert len(places) > len(view.diff.groups) > 1

    def step(label):
        view.go(next(link.spot for link in view.instance_links(view.spot) if link.label == label))
        return view.spot.entry, view.spot.instance

    assert [step("Next") for _ in places] == [*places[1:], places[0]]
    assert [step("Previous") for _ in places] == places[::-1]
    step("Next")
    view.go(view.whole("m"))
    assert view.instance_links(view.spot)[1].label == f"{len(places)} places"
    assert step("Next") == places[2]


def test_a_folded_change_is_marked_and_opens_on_its_block_in_both_panes():
    after = stack()
    after.graph.initializers["model.h.2.mlp.fc.weight"].const_value.numpy()[0, 0] += 1
    view = comparison(stack(), after)
    view.go(view.whole("m"))
    assert marks(view, 0) == marks(view, 1) == {"[model.h.*]": "changed"}
    [fold] = view.scene(view.spot, 1).focus
    view.go(view.spot_of(1, fold.buttons[0].region))
    assert marks(view, 0) == marks(view, 1) == {"model.h.2.mlp.fc:up": "changed"}


@pytest.mark.parametrize("pane", [0, 1])
def test_a_node_on_one_side_only_is_shown_beside_its_surroundings(pane):
    longer = stack(modules=False)
    softmax = node_named(longer, "model.h.1.attn:softmax")
    extra = ir.node("Relu", softmax.inputs, name="extra")
    longer.graph.insert_before(softmax, extra)
    softmax.replace_input_with(0, extra.outputs[0])
    view = comparison(*[longer, stack(modules=False)][:: 1 - 2 * pane])
    assert marks(view, pane)["extra"] == ("removed", "added")[pane]
    assert "model.h.1.attn:softmax" in names(view, 1 - pane)
    assert "head:project" not in names(view, 1 - pane)


def test_a_change_in_a_subgraph_is_opened_and_marks_its_owner():
    after = branching()
    node_named(after, "negate").op_type = "Exp"
    view = comparison(branching(), after)
    assert set(marks(view, 0)) == set(marks(view, 1)) == {"negate"}
    view.go(view.whole("m"))
    assert marks(view, 1) == {"choice": "changed"}
    _, choice = view.scene(view.spot, 1).boxes
    view.go(view.spot_of(1, choice.buttons[0].region))
    assert names(view, 0) == names(view, 1) == {"root", "call"}


def test_a_part_on_one_side_only_leaves_the_other_pane_empty():
    view = compare({"a": stack()}, {"a": stack(), "b": branching()}).view()
    assert view.scene(view.spot, 0) is None
    assert marks(view, 1) == {"outer": "added", "choice": "added"}
    assert "image/svg+xml" in view._repr_html_()


def test_lone_parts_of_different_names_are_shown_together():
    view = compare({"old": stack()}, {"new": stack(fused=True)}).view()
    assert marks(view, 0)
    assert marks(view, 1)


def test_equal_graphs_show_whole_and_have_no_entry_to_pick():
    view = comparison(stack(), stack())
    assert "[model.h.*]" in names(view, 0) & names(view, 1)
    assert str(view) == str(view.diff)
    with pytest.raises(nb.Error, match="has 0"):
        view.pick(0)
