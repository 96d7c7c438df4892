"""A result names what it came from and goes when that changes, and no click throws work away."""

import os

import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.session.step import Step
from tests.widgets.files import define_scale, silu_file
from tests.widgets.mouse import text_of, until
from tests.widgets.pane import Pane

pytestmark = pytest.mark.quick


@pytest.fixture
def mouse(session, mouse_on):
    define_scale()
    return mouse_on(nb.workbench(session))


def origin(mouse, is_old=False):
    return text_of(mouse.find("data-old", str(is_old).lower()) or "")


def factors(session):
    return [step.surgery.parameters.get("factor") for step in session.history]


def apply_scale(mouse, factor):
    mouse.click("surgery scale")
    mouse.type("scale.factor", factor)
    mouse.click("Preview", "Apply")


def test_applied_goes_with_its_value_and_comes_back_with_it(mouse):
    apply_scale(mouse, "2")
    assert origin(mouse) == "Preview of scale · Original model · factor: 2"
    assert "Applied." in mouse.text
    mouse.type("scale.factor", "3")
    assert ("Applied." in mouse.text, "Broken" in mouse.text) == (False, False)
    assert origin(mouse, is_old=True).endswith("factor: 2). Changed since: factor.")
    assert mouse.control.widget.panes.viewer is None
    mouse.type("scale.factor", "2")
    assert ("Applied." in mouse.text, "Broken" in mouse.text) == (True, True)


def test_a_preview_goes_when_a_cell_defines_its_surgery_anew(mouse):
    mouse.click("surgery scale")
    mouse.type("scale.factor", "2")
    mouse.click("Preview")
    define_scale()
    mouse.control.redraw()
    assert not mouse.can_click("Apply")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda session: session.apply(S.fuse_activations()), "the history"),
        (lambda session: session.configure(threads=2), "the runtime options"),
        (lambda _: os.utime("other.onnx", (0, 0)), "Reference"),
    ],
)
def test_a_verdict_turns_old_through_a_cell(mouse, session, change, named):
    silu_file("other.onnx")
    mouse.click("tab Diagnose")
    mouse.type("diagnosis_reference", "other.onnx")
    mouse.click("Locate")
    assert "Reference: other.onnx" in origin(mouse)
    assert "Matches" in mouse.text
    change(session)
    mouse.control.redraw()
    assert "Matches" not in mouse.text
    assert origin(mouse, is_old=True).endswith(f"Changed since: {named}.")


def test_an_error_is_old_once_a_field_changes_and_gone_at_the_next_click(mouse):
    mouse.click("surgery expose", "Preview")
    assert "needs a value" in mouse.error
    field = f"expose.{S.expose.required[0]}"
    mouse.type(field, "")
    assert mouse.error
    mouse.type(field, "hidden")
    assert (mouse.error, "old error" in mouse.status) == ("", True)
    mouse.click("surgery fuse_norms")
    assert "needs a value" not in text_of(mouse.control.widget._head)


def test_what_is_typed_during_the_work_makes_its_result_old(mouse):
    @S.define
    def waiting(draft, label: str):
        progress.report("started")
        until(lambda: mouse.control._state.text("waiting.label") == "later")

    mouse.control.redraw()
    mouse.click("surgery waiting")
    mouse.type("waiting.label", "first")
    mouse.press("Preview")
    until(lambda: "started" in mouse.status)
    mouse.type("waiting.label", "later")
    mouse.wait()
    assert "label: 'first'" in origin(mouse, is_old=True)


def test_each_tab_has_a_reference_of_its_own(mouse):
    mouse.click("tab Diagnose")
    mouse.type("diagnosis_reference", "absent.onnx")
    mouse.click("tab Try")
    mouse.type("reference", "absent.onnx")
    mouse.click("tab Surgeries", "surgery fuse_activations", "Preview", "tab Save", "Write report")
    assert (mouse.error, "absent.onnx" in mouse.control.code) == ("", False)
    assert mouse.status.startswith("Wrote")
    mouse.type("report_reference", "toy.onnx")
    assert not mouse.status.startswith("Wrote")
    mouse.click("Write report")
    assert mouse.control.code.endswith("reference='toy.onnx')")


def test_a_step_in_the_middle_is_replaced_from_its_form(mouse, session):
    apply_scale(mouse, "2")
    session.apply(S.fuse_activations())
    mouse.type("scale.factor", "1.00000001")
    mouse.click("Preview in place of step 1")
    assert ("Matches" in mouse.text, factors(session)) == (True, [2, None])
    mouse.click("Apply")
    assert factors(session) == [1.00000001, None]
    assert session.parity().ok
    again = nb.load("toy.onnx")
    exec(mouse.control.code, {"s": again, "scale": session.history[0].surgery.definition})
    assert again.recipe == session.recipe


def test_a_cancelled_parity_check_says_that_the_preview_stays(mouse, monkeypatch):
    monkeypatch.setattr(Step, "parity", lambda _: until(lambda: progress.report("comparing")))
    mouse.click("surgery fuse_activations")
    mouse.press("Preview")
    until(lambda: "comparing" in mouse.status)
    mouse.click("Cancel")
    assert "The preview is whole" in mouse.status
    assert (mouse.can_click("Apply"), mouse.can_click("Check parity")) == (True, True)


def test_a_cancel_that_comes_after_the_change_does_not_deny_it(mouse, session, monkeypatch):
    def cancel_while_drawing():
        if session.history and (job := mouse.control._state.job):
            job.cancel()
            progress.report("drawing")

    monkeypatch.setattr(mouse.control, "_get_viewer", cancel_while_drawing)
    mouse.click("Optimize")
    assert len(session.history) == 1
    assert "finished before Cancel" in mouse.status
    assert mouse.control.code.endswith("s.optimize()")


def test_undo_keeps_the_place_in_the_graph_tab(mouse, session):
    session.apply(S.set_constant("w", 0))
    session.apply(S.fuse_activations())
    mouse.click("tab Graph")
    panes = mouse.control.widget.panes
    panes.viewer.show(node="project")
    mouse.click("Undo")
    assert ([node.name for node in panes.viewer.region.around], panes.viewer.selection.name) == (["project"], "project")
    assert Pane(panes).screen["panes"][0]["drawing"]["keepsPlace"]
    assert Pane(panes).screen["back"]


def test_undo_keeps_the_place_among_the_changes(mouse, session):
    session.apply(S.set_constant("w", 0))
    session.apply(S.fuse_activations())
    session.apply(S.set_constant("w", 1))
    mouse.click("tab Graph", "Changes from the original")
    panes = mouse.control.widget.panes
    panes.viewer.pick(1)
    mouse.click("Undo")
    assert "QuickGelu" in panes.viewer.diff.groups[panes.viewer.spot.entry].summary
    assert session.diff().view().spot.entry == 0
    panes.viewer.go(panes.viewer.spot_of(0, panes.viewer.sides[0].get_index("model").find_module_region("act")))
    mouse.click("history 0")
    assert panes.viewer.region.module == "act"


def test_a_view_says_when_its_session_or_its_runtime_options_have_changed(session):
    session.apply(S.fuse_activations())
    pane = Pane(session.view().widget)
    pane.send(run={"inputs": "x=[[1, 2]]"})
    step = pane.tools["step"]
    assert (step["origin"], step["texts"]) == ("After step 1, fuse_activations", {"inputs": "x=[[1, 2]]"})
    session.undo()
    assert "(After step 1, fuse_activations)" in pane.tools["old"]
    pane.send(follow=True)
    assert "old" not in pane.tools
    assert pane.tools["step"] == step | {"origin": "Original model"}
    session.configure(threads=2)
    pane.widget.redraw()
    assert pane.tools["step"]["hasOldOptions"]
    pane.widget.close()


def test_a_run_whose_overlay_is_cancelled_leaves_the_former_run(session, monkeypatch):
    view = session.view(overlay="range")
    pane, before = Pane(view.widget), (view.numbers, view.overlay)
    monkeypatch.setattr(type(view.numbers), "compute_overlay", lambda *_: until(lambda: progress.report("measuring")))
    view.widget._receive(view.widget, {"run": {"inputs": "x=[[1, 2]]"}}, [])
    until(lambda: "measuring" in view.widget._status)
    pane.send(cancel=True)
    assert view.numbers is before[0]
    assert view.overlay is before[1]
    view.widget.close()
