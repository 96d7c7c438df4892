"""The workbench on a file from another tool, which needs no export."""

import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.widgets.workbench.panels.model import find_local_models
from tests.widgets.files import define_scale, silu_file
from tests.widgets.mouse import text_of, until

REPOSITORY = Path(__file__).parents[2]


def names(steps):
    return [str(step.surgery.recipe_step) for step in steps]


def test_the_title_names_the_file(tmp_path, mouse_on):
    mouse = mouse_on(nb.workbench(nb.load(silu_file(tmp_path / "from a colleague.onnx"))))
    assert text_of(mouse.control.widget._head).startswith("from a colleague.onnx")


@pytest.mark.quick
def test_a_preview_shows_diff_panes_and_parity_and_changes_nothing(session, mouse_on):
    mouse = mouse_on(nb.workbench(session))
    mouse.click("surgery fuse_activations")
    assert not mouse.can_click("Apply")
    mouse.click("Preview")
    assert "Sigmoid, Mul -> QuickGelu" in mouse.text
    assert "Matches the file as opened" in mouse.text
    assert mouse.control.widget.panes.viewer.diff.nodes_after == 2
    assert session.history == []

    mouse.click("Apply")
    assert names(session.history) == ["fuse_activations()"]
    assert not mouse.can_click("Apply")


@pytest.mark.quick
def test_the_list_follows_what_python_does(session, mouse_on):
    mouse = mouse_on(nb.widgets.surgery_picker(session))
    assert mouse.entry("fuse_activations") == (True, "fuse_activations Rewrites 1 place.")
    session.apply(S.fuse_activations())
    fits, text = mouse.entry("fuse_activations")
    assert not fits
    assert "already a single QuickGelu" in text
    assert mouse.find("data-key", "history 1")["attributes"]["aria-current"] == "true"


@pytest.mark.quick
def test_a_preview_of_another_state_or_another_form_cannot_be_applied(session, mouse_on):
    scale = define_scale()
    mouse = mouse_on(nb.workbench(session))
    mouse.click("surgery scale")
    mouse.type("scale.factor", "2")
    mouse.click("Preview")
    assert "Broken" in mouse.text
    assert mouse.can_click("Apply")
    mouse.send(fields={"scale.factor": "3"}, click="Apply")
    mouse.wait()
    assert session.history == []
    assert not mouse.can_click("Apply")

    mouse.type("scale.factor", "2")
    session.apply(scale(5))
    assert not mouse.can_click("Apply")
    assert mouse.control.widget.panes.viewer is None


@pytest.mark.quick
def test_the_code_repeats_the_clicks_whatever_was_typed(session, mouse_on, tmp_path):
    awkward = 'it\'s "a\\b"); raise SystemExit #'
    silu_file(tmp_path / f"{awkward}.onnx")
    scale = define_scale()
    mouse = mouse_on(nb.workbench())
    mouse.click(f"open {awkward}.onnx", "Optimize", "surgery scale")
    mouse.type("scale.factor", "0.5")
    mouse.click("Preview", "Apply", "history 0", "history 2", "tab Try", "Compare", "tab Save")
    mouse.type("folder", awkward)
    mouse.click("Save", "Write report")
    assert mouse.error == ""
    assert re.fullmatch(r"Wrote out/model-\w{8}\.html\.", mouse.status)

    saved = (tmp_path / awkward).rename(tmp_path / "by mouse")
    exec(mouse.control.code, scope := {"scale": scale})
    assert names(scope["s"].history) == ["fuse_activations()", "scale(factor=0.5)"]
    assert not nb.diff(saved, tmp_path / awkward)


@pytest.mark.quick
def test_the_code_repeats_any_mix_of_clicks_and_cells(session, mouse_on):
    scale, choose = define_scale(), random.Random(0).choice
    mouse = mouse_on(nb.workbench(session))
    for factor in range(2, 40):
        moves = [lambda factor=factor: session.apply(scale(factor))]
        moves += [session.undo, lambda: mouse.click("Undo")] * bool(session.history)
        moves += [session.redo, lambda: mouse.click("Redo")] * bool(session.undone)
        choose(moves)()
        exec(mouse.control.code, scope := {"s": nb.load("toy.onnx"), "scale": scale})
        assert (names(scope["s"].history), names(scope["s"].undone)) == (names(session.history), names(session.undone))


@pytest.mark.quick
def test_an_error_shows_in_the_widget_and_stays_out_of_the_code(session, mouse_on, tmp_path):
    (tmp_path / "bad.onnx").write_text("<html>")
    mouse = mouse_on(nb.workbench())
    mouse.click("open bad.onnx")
    assert "a web page" in mouse.error
    assert "bad.onnx" not in mouse.control.code
    mouse.click("open toy.onnx")
    assert mouse.error == ""


@pytest.mark.quick
def test_a_preview_outlives_a_parity_that_cannot_be_measured(session, mouse_on):
    mouse = mouse_on(nb.workbench(session))
    mouse.send(fields={"preview_reference": "absent.onnx"})
    mouse.click("surgery fuse_activations", "Preview")
    assert "Parity is not known" in mouse.text
    assert mouse.can_click("Apply")
    mouse.type("preview_reference", "toy.onnx")
    mouse.click("Check parity")
    assert "Matches the reference" in mouse.text


@pytest.mark.quick
def test_work_shows_progress_blocks_other_clicks_and_can_be_cancelled(session, mouse_on):
    @S.define
    def endless(draft, label: str):
        until(lambda: progress.report(label))

    session.apply(S.fuse_activations())
    mouse = mouse_on(nb.workbench(session))
    mouse.click("surgery endless")
    mouse.type("endless.label", "still going")
    mouse.press("Preview")
    until(lambda: "still going" in mouse.status)
    mouse.send(click="Undo")
    mouse.click("Cancel")
    assert (mouse.status, mouse.error, len(session.history)) == ("Cancelled.", "", 1)
    mouse.click("Undo")
    assert session.history == []


@pytest.mark.quick
def test_a_slow_dry_run_gives_way_to_a_click(session, mouse_on):
    started = threading.Event()

    @S.define
    def endless(draft):
        started.set()
        until(lambda: progress.report(""))

    mouse = mouse_on(nb.workbench(session))
    until(started.is_set)
    mouse.click("Optimize")
    assert names(session.history) == ["fuse_activations()"]


@pytest.mark.quick
def test_the_graph_tab_follows_the_history(session, mouse_on):
    mouse = mouse_on(nb.workbench(session))
    panes = mouse.control.widget.panes
    mouse.click("tab Graph")
    session.optimize()
    assert panes.viewer.sides[0].parts["model"] is session.bundle["model"]
    mouse.click("Changes from the original")
    assert (panes.viewer.diff.nodes_before, panes.viewer.diff.nodes_after) == (3, 2)


@pytest.mark.quick
def test_a_closed_widget_lets_go_of_the_session(session):
    bench = nb.workbench(session)
    bench.close()
    session.optimize()
    assert "fuse_activations" not in bench.code


@pytest.mark.parametrize("widget", [nb.workbench, nb.widgets.surgery_picker, nb.widgets.parity_explorer])
def test_anything_but_a_session_is_refused(widget, session):
    for given, advice in [
        ("model.onnx", r"not str.*nb\.load\('model\.onnx'\)"),
        (nb.stepwise("any/name"), r"\.finish\(\)"),
        (session.bundle, "Get one from"),
        (False, "not bool"),
    ]:
        with pytest.raises(nb.Error, match=advice):
            widget(given)


@pytest.mark.parametrize(
    ("tab", "fields", "key", "message"),
    [
        ("Model", {"model": " "}, "Open", "Type a hub id"),
        ("Model", {"model": "absent.onnx"}, "Open", "does not exist"),
        ("Model", {"model": "x" * 5000}, "Open", "length"),
        ("Model", {"model": "~nobody-here/x.onnx"}, "Open", "path"),
        ("Model", {"model": "any/name", "opset": "23.0"}, "Open", "whole number"),
        ("Model", {"model": "any/name", "opset": "9" * 5000}, "Open", "whole number"),
        ("Model", {"model": "any/name", "opset": "7"}, "Open", "opset"),
        ("Model", {"model": "any/name", "layout": "mergde"}, "Open", "merged"),
        ("Try", {"reference": "absent.onnx"}, "Compare", "does not exist"),
        ("Diagnose", {"diagnosis_reference": "absent.onnx"}, "Locate", "does not exist"),
        ("Save", {"folder": ""}, "Save", "Expected the path"),
        ("Save", {"folder": "toy.onnx"}, "Save", "toy.onnx"),
        ("Save", {"report": "toy.onnx"}, "Write report", "ends in .html"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.quick
def test_a_bad_field_is_explained_and_changes_nothing(session, mouse_on, tab, fields, key, message):
    mouse = mouse_on(nb.workbench(session))
    bundle = session.bundle
    mouse.click(f"tab {tab}")
    mouse.send(fields=fields)
    mouse.click(key)
    assert message in mouse.error
    assert not re.match(r"\w+(Error|Exception): ", mouse.error), "It was no nb.Error."
    assert mouse.control.session is session
    assert session.bundle is bundle
    assert not nb.diff("toy.onnx", session)


@pytest.mark.quick
def test_a_parameters_name_does_not_become_code(session, mouse_on):
    @S.define
    def anything(draft, **settings):
        pass

    settings = {"a=1/0, b": "$x$ 模型\n", "class": 2, "\N{LATIN SMALL LIGATURE FI}": 3}
    mouse = mouse_on(nb.workbench(session))
    session.apply(anything(**settings))
    exec(mouse.control.code, scope := {"s": nb.load("toy.onnx"), "anything": anything})
    assert scope["s"].history[0].surgery.parameters == settings


@pytest.mark.quick
def test_find_local_models_are_those_that_can_be_opened(session, tmp_path):
    session.save(tmp_path / "out" / "saved")
    session.save(tmp_path / ".hidden")
    (tmp_path / "not UTF-8 \udce9.onnx").touch()
    session.save(tmp_path / "far" / "too" / "deep")
    assert find_local_models(Path()) == ["toy.onnx", "out/saved"]


def test_a_foreign_file_needs_no_torch(session, tmp_path):
    clicks = ["open toy.onnx", "surgery fuse_activations", "Preview", "Apply", "tab Graph", "tab Save", "Write report"]
    code = f"""
import sys; sys.path.insert(0, {str(REPOSITORY)!r})
import nbtools as nb
from tests.widgets.mouse import Mouse
mouse = Mouse(nb.workbench())
mouse.click(*{clicks})
print(mouse.status, "torch" in sys.modules)"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.fullmatch(r"Wrote out/model-\w{8}\.html\. False", said.strip())


def test_each_widget_leaves_readable_output_under_nbclient(session, tmp_path):
    cells = [
        "import nbtools as nb; s = nb.load('toy.onnx'); s.optimize(); nb.workbench(s)",
        "nb.widgets.surgery_picker(s)",
        "nb.widgets.parity_explorer(s)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in notebook.cells:
        shown = next(output.data for output in cell.outputs if "data" in output)
        assert "rewrote 1 of 1" in shown["text/plain"]
        assert "rewrote 1 of 1" in shown["text/html"]
