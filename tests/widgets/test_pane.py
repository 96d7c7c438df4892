"""Numbers, overlays and edits in the graph pane, without a browser."""

import base64
import re

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.graph.numbers.results import OVERLAYS
from tests.models import exported
from tests.widgets.mouse import until
from tests.widgets.pane import Pane, unpack

pytestmark = pytest.mark.quick

X = np.array([[1.0, -2.0], [0.5, 3.0], [0.0, 1.0]], np.float32)
HIDDEN = X @ np.array([[1, 2], [3, 4]])


@pytest.fixture
def view(session):
    view = session.view()
    yield view
    view.widget.close()


@pytest.fixture
def pane(view):
    return Pane(view.widget)


def cells_of(pane):
    return pane.card["numbers"]["heatMap"]["cells"]


def shades_of(pane):
    return {box: (level, text) for box, level, text in pane.tools["overlay"]["shades"]}


@pytest.mark.parametrize("typed", [f"x={X.tolist()}", str({"x": X.tolist()}), "arrays.npz"])
def test_an_edge_shows_the_numbers_of_what_was_typed(pane, typed):
    np.savez("arrays.npz", x=X)
    pane.click(edge="hidden")
    assert "only after a run" in pane.card["numbers"]["problem"]
    pane.send(run={"inputs": typed})
    assert (pane.facts["Shape"], pane.facts["Range"]) == ("float32[3, 2]", "-6 to 13")
    assert cells_of(pane) == HIDDEN.tolist()
    assert sum(pane.card["numbers"]["histogram"]["counts"]) == HIDDEN.size


@pytest.mark.parametrize(
    ("typed", "message"),
    [("x=open('file', 'w')", "cannot be read"), ("z=[1]", "'z'"), ("gone.npz", "gone.npz"), ("x=[[1, 2, 3]]", "shape")],
)
def test_a_bad_input_is_explained_and_the_last_run_stays(pane, view, typed, message):
    pane.send(run={"inputs": ""})
    numbers = view.numbers
    pane.send(run={"inputs": typed})
    assert message in pane.widget.error
    assert not re.match(r"\w+Error", pane.widget.error)
    assert view.numbers is numbers


def test_nans_and_infinities_are_counted_and_marked(pane):
    pane.send(run={"inputs": "x=[[nan, 0], [inf, 0], [1, 1]]"})
    pane.send(overlay="range")
    pane.click("project")
    assert pane.facts["Not finite"] == "2 NaN, 2 infinite"
    assert cells_of(pane) == [["nan", "nan"], ["inf", "inf"], [4, 6]]
    assert shades_of(pane)["project"] == (5, "not finite")


def test_a_weight_has_numbers_without_a_run_also_in_a_comparison(session):
    comparison = session.preview(S.fuse_activations()).view()
    pane = Pane(comparison.widget)
    pane.send(reveal="w")
    assert cells_of(pane) == [[1, 2], [3, 4]]


def test_an_overlay_shades_by_its_numbers_and_follows_the_run(pane):
    pane.send(run={"inputs": f"x={X.tolist()}"})
    pane.send(overlay="range")
    assert shades_of(pane) == {"project": (1, "13"), "curve": (0, "1"), "product": (1, "13")}
    pane.send(run={"inputs": "x=[[1000, 0]]"})
    assert shades_of(pane)["project"] == (3, "2,000")
    pane.send(overlay="flops")
    assert shades_of(pane)["project"] == (4, "8 FLOP")
    [row] = pane.tools["overlay"]["table"]["rows"]
    assert (row["name"], row["nodes"], row["share"]) == ("act", 3, "100%")


def test_overlays_from_python(session):
    for view in (
        session.view(overlay="bytes"),
        nb.view("toy.onnx", overlay="bytes"),
        nb.view(session, overlay="bytes"),
    ):
        assert len(view.overlay.by_node) == 3
        assert re.search(r"act +\d+ B", str(view))
    with pytest.raises(nb.Error, match="Did you mean 'flops'"):
        session.view(overlay="flop")
    with pytest.raises(nb.Error, match="needs a reference"):
        session.view(overlay="error")


def test_an_edit_is_previewed_applied_and_undone_and_the_numbers_follow(session, view, pane):
    pane.send(run={"inputs": f"x={X.tolist()}"})
    pane.send(overlay="range")
    pane.click("project")
    pane.preview("Set w", value="[[10, 0], [0, 10]]")
    preview = pane.tools["preview"]
    assert (preview["tone"], len(pane.screen["panes"]), session.history) == ("bad", 2, [])

    pane.send(apply=True)
    pane.use_card(tab="Numbers")
    assert (view.selection.name, cells_of(pane)) == ("project", (10 * X).tolist())
    assert "relative" in pane.facts["Error"]
    assert shades_of(pane)["project"] == (1, "30")
    again = {"s": nb.load("toy.onnx"), "S": S}
    exec(preview["code"], again)
    assert not nb.diff(session, again["s"])

    pane.send(history="undo")
    assert (session.history, cells_of(pane)) == ([], HIDDEN.tolist())


@pytest.mark.parametrize(
    ("box", "title", "texts", "surgery"),
    [
        ("project", "Rename the node", {"name": "first"}, "rename"),
        ("project", "Rename the output", {"name": "h"}, "rename"),
        ("project", "Expose", {}, "expose"),
        ("curve", "Cut here: keep before", {}, "cut"),
        ("curve", "Remove", {}, "remove_node"),
        ("curve", "Insert", {"op_type": "Relu"}, "insert_node"),
        ("product", "Rewire input 1", {"value": "x"}, "rewire"),
        ("curve", "Keep in float32", {}, "to_float16"),
    ],
)
def test_each_edit_applies_and_keeps_the_place(session, view, pane, box, title, texts, surgery):
    view.show("act")
    pane.click(box)
    pane.preview(title, **texts)
    assert "not known" not in pane.tools["preview"]["verdict"]
    pane.send(apply=True)
    assert [step.surgery.name for step in session.history] == [surgery]
    assert (view.region.module, view.region.graph) == ("act", session.bundle["model"].graph)
    assert view.selection is not None


def test_a_refusal_shows_its_reason_beside_the_form(session, pane):
    pane.click("project")
    pane.preview("Rewire input 0", value="gate")
    assert "gate" in pane.card["editing"]["refusal"]
    assert (pane.card["editing"]["texts"], "preview" in pane.tools) == ({"value": "gate"}, False)


def test_a_view_stays_on_its_state_and_edits_only_the_current_one(session, view, pane):
    pane.click("curve")
    pane.preview("Remove")
    step = session.apply(S.set_constant("w", 0))
    pane.send(apply=True)
    assert "has changed" in pane.widget.error
    assert session.history == [step]
    pane.send(discard=True)
    assert pane.card["editing"] == {"outdated": True}
    pane.send(run={"inputs": f"x={X.tolist()}"})
    pane.click("project")
    assert cells_of(pane) == HIDDEN.tolist()
    pane.send(follow=True)
    assert not np.any(cells_of(pane))


def test_a_late_message_does_not_act_on_the_next_card(session, pane):
    pane.click("curve")
    pane.open_edit("Remove")
    earlier = pane.card["number"]
    pane.click("project")
    pane.open_edit("Expose")
    pane.send(card=earlier, texts={}, preview=True)
    assert "preview" not in pane.tools


def test_long_work_shows_its_progress_and_can_be_cancelled(view, pane, monkeypatch):
    monkeypatch.setattr(view, "run", lambda *_: until(lambda: progress.report("layer 7")))
    pane.widget._receive(pane.widget, {"run": {}}, [])
    until(lambda: "Running: layer 7" in pane.widget._status)
    pane.send(cancel=True)
    assert (pane.widget._status, pane.widget.error) == ("", "")


def test_the_report_has_overlays_and_none_of_the_users_data(session, view):
    view.run({"x": [[12345, 0]]})
    view.set_overlay("range")
    html = session.report("report.html").read_text()
    recording = unpack(base64.b64decode(re.search(r'<script type="application/gzip">(.*?)<', html)[1]))
    assert [*recording["overlays"], *recording["missing"]] == list(OVERLAYS)
    assert "needs a reference" in recording["missing"]["error"]
    assert "dummy inputs" in recording["overlays"]["range"]["remark"]
    assert recording["overlays"]["range"]["table"]["rows"][0]["number"] < 100


def test_a_single_file_does_not_offer_numbers_that_belong_to_the_graphs_inside():
    session = exported("gpt2")[1]
    session.apply(S.generation_loop(max_new_tokens=2))
    assert Pane(session.view().widget).tools["overlays"] == []
    inside = session.view(overlay="flops")
    assert inside.overlay.fold_nodes(inside.region.graph) > 0
