"""Finding anything in a view, and reading every attribute."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools.graph.diff import compare
from nbtools.graph.view import View
from nbtools.graph.view.attributes import read_attribute
from tests.graph.stacks import branching, marked_up, stack

pytestmark = pytest.mark.quick


@pytest.fixture
def view():
    return View({"decoder": stack(12), "other": branching()})


@pytest.mark.parametrize(
    ("text", "name", "kind"),
    [
        ("mask", "mask", "input"),
        ("present.11", "present.11", "output"),
        ("H.3.MLP", "model.h.3.mlp", "module"),
        ("softm", "Softmax", "operator"),
        ("7.mlp.fc.wei", "model.h.7.mlp.fc.weight", "weight"),
        ("5.mlp.act:erf", "model.h.5.mlp.act:erf", "node"),
        ("5.mlp.act:erf_", "model.h.5.mlp.act:erf_out", "value"),
        (" erf 10.mlp ", "model.h.10.mlp.act:erf", "node"),
        ("model.h.*.attn", "model.h.0.attn", "module"),
        ("negate", "negate", "node"),
        ("double", "double", "node"),
        ("else_br", "If else_branch", "graph"),
    ],
)
def test_the_best_match_comes_first(view, text, name, kind):
    best = view.search(text)[0]
    assert (best.name, best.kind) == (name, kind)


def test_an_operator_is_followed_by_its_nodes_and_revealing_it_steps_through_them(view):
    found = view.search("Sum")
    assert [match.name for match in found] == ["Sum", *(f"model.h.{index}:residual" for index in range(12))]
    for index in range(3):
        view.reveal(found[0])
        assert view.selection.name == f"model.h.{index}:residual"


@pytest.mark.parametrize("text", ["", "  ", "no such name", "((", "[a-z]+", "\\", "*" * 50 + "q"])
def test_other_texts_match_nothing(view, text):
    assert view.search(text) == []


def test_wrong_arguments_are_explained(view):
    with pytest.raises(nb.Error, match="as text, not NoneType"):
        view.search(None)
    with pytest.raises(nb.Error, match=re.escape("Did you mean 'model.h.3.attn'")):
        view.reveal("model.h.3.atnn")
    for text in ("head", "model.h.*"):
        with pytest.raises(nb.Error, match="from this view's search"):
            view.reveal(View({"decoder": stack()}).search(text)[0])


@pytest.mark.parametrize(
    "model", [stack(8), stack(60, modules=False), branching(), marked_up("<b>[*(")], ids=["blocks", "flat", "if", "odd"]
)
def test_every_name_that_a_pane_prints_is_found(model):
    view = View({"m": model})
    for spot in [view.spot, *(view.spot_of(0, to) for box in view.scene(view.spot, 0).boxes for to in box.insides[:1])]:
        view.go(spot)
        scene = view.scene(spot, 0)
        printed = [text for box in scene.boxes[:20] for text in (box.name, box.title)]
        printed += [edge.label for edge in list(scene.edge_names)[:30]]
        assert [text for text in printed if not view.search(text)] == []


def test_every_match_can_be_revealed():
    model = stack(2)
    model.graph.inputs.append(ir.val("unused input"))
    model.graph.register_initializer(ir.val("unused weight", const_value=ir.tensor([1.0])))
    view = View({"m": model, "other": branching()})
    matches = list(dict.fromkeys(match for letter in "aeioux" for match in view.search(letter)))
    assert {match.kind for match in matches} == set("input output module operator weight node value graph".split())  # noqa: SIM905
    for match in matches:
        view.show()
        view.reveal(match)
        assert view.region.part == match.part
        if match.kind != "graph":
            assert view.selected.is_centred
            assert match.name in (view.selection.name.strip("[]"), view.selection.op_type) or "*" in match.name
        if match.kind in ("input", "output"):
            assert any(edge.value is match.target for edge in view.scene(view.spot, 0).edge_names)


def test_a_match_on_screen_does_not_move_the_pane(view):
    for name in ("head:project", "x", "head.weight"):
        view.reveal(name)
        assert (view.selection.name, view.visited) == (name, [])


def test_a_comparison_finds_what_is_on_either_side():
    both = compare({"m": stack()}, {"m": stack(fused=True)}).view()
    assert [match.kind for match in both.search("head:project")] == ["node", "output"]
    for text, pane, mark in [("2.mlp.act:tanh", 0, "removed"), ("1.mlp.act:gelu", 1, "added")]:
        both.reveal(text)
        assert (both.selected.pane, both.selection.mark) == (pane, mark)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (list(range(200)), str(list(range(200)))),
        ([0.1] * 9, str([0.1] * 9)),
        (["a, b", "é"] * 5, str(["a, b", "é"] * 5)),
        ("word " * 100, "word " * 100),
        (ir.tensor(np.arange(12).reshape(3, 4)), f"int64[3, 4] {list(range(12))}"),
        (ir.StringTensor([b"yes", b"no"], shape=ir.Shape([2])), "string[2] ['yes', 'no']"),
        (branching().graph, "graph (flag, x) -> (y) of 2 nodes: Abs, If"),
    ],
    ids=["ints", "floats", "strings", "string", "tensor", "texts", "graph"],
)
def test_an_attribute_is_written_out(value, text):
    node = ir.node("Custom", [], {"setting": value}, name="node")
    view = View({"m": ir.Model(ir.Graph([], node.outputs, nodes=[node]), ir_version=10)}, node="node")
    assert view.selection.attributes == {"setting": text}
    assert text.strip() in str(view.selection)


def test_the_pages_of_a_long_attribute_hold_all_of_it():
    attribute = ir.AttrInt64s("ids", range(2500))
    pages = [read_attribute(attribute, page) for page in range(read_attribute(attribute).count)]
    assert [int(number) for page in pages for number in page.text[1:].split("]")[0].split(", ")] == list(range(2500))
    assert pages[-1].text.endswith("(elements 2,001 to 2,500 of 2,500)")
