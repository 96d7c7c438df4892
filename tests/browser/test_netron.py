"""Views and comparisons in a real JupyterLab, whose clock is 200 days ahead throughout."""

import json
import time

import pytest
from playwright.sync_api import expect

from tests.browser.lab import box, pane

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b id=bold>模型"
SETUP = """
from nbtools.graph.diff import compare
from nbtools.graph.view import View
from tests.graph.stacks import *

def comparison():
    after = stack(fused=True)
    node_named(after, "head:project").op_type = "Gemm"
    return compare({"decoder": stack()}, {"decoder": after}).view()
"""
CELLS = {
    "setup": SETUP,
    "view": "view = View({'decoder': stack(12), 'other': branching()}); view",
    "comparison": "both = comparison(); both",
    "markup": f"odd = compare({{'m': stack(2)}}, {{'m': marked_up({MARKUP!r})}}).view(); odd",
    "embedded": (
        "import ipywidgets; from nbtools.widgets.netron.widget import NetronWidget\n"
        "embedded = NetronWidget(height=300); tabs = ipywidgets.Tab([ipywidgets.Label('first'), embedded]); tabs"
    ),
}


@pytest.fixture(scope="module")
def notebook(open_notebook):
    opened = open_notebook(list(CELLS.values()), days_ahead=200)
    opened.run(0)
    return opened


@pytest.fixture
def show(notebook):
    """Runs a cell afresh. Afterwards, nothing may have thrown or have left Jupyter's port."""
    yield lambda name: notebook.run(list(CELLS).index(name))
    notebook.command("notebook:clear-all-cell-outputs")
    assert notebook.take_errors() == []
    assert notebook.hosts == {notebook.lab.host}


def test_netron_draws_with_the_clock_ahead(show):
    frame = pane(show("view"))
    expect(frame.locator("[data-box]")).to_have_count(4)
    expect(box(frame, "[model.h.*]")).to_contain_text("12 blocks")
    assert frame.locator("body").evaluate("() => new Date().getTime()") / 1000 > time.time() + 199 * 86400


def test_a_click_reaches_python_and_shows_the_details(show, notebook):
    output = show("view")
    box(pane(output), "head:project").click()
    for fact in ("toy/modeling.py:7", "float32[batch, 16]", "head.weight", "std"):
        expect(output.locator(".nbv-card")).to_contain_text(fact)
    assert notebook.evaluate("[view.selection.name, view.selection.module]") == ["head:project", "head"]

    output.get_by_role("button", name="Close").click()
    expect(output.locator(".nbv-card")).to_be_hidden()
    assert notebook.evaluate("view.selection") is None


def test_a_folded_block_opens_and_closes_by_mouse(show):
    output = show("view")
    frame = pane(output)
    frame.get_by_text("Open block 0").click()
    expect(box(frame, "model.h.0.attn:softmax")).to_be_attached()
    output.get_by_role("button", name="Back").click()
    box(frame, "[model.h.*]").click()
    output.get_by_role("button", name="Block 11").click()
    expect(box(frame, "model.h.11.attn:softmax")).to_be_attached()
    output.locator(".nbv-crumb", has_text="decoder").click()
    expect(box(frame, "[model.h.*]")).to_be_visible()


def test_another_part_its_subgraph_and_a_function_open_by_mouse(show):
    output = show("view")
    output.get_by_role("button", name="other").click()
    frame = pane(output)
    frame.get_by_text("Open 2 nodes").click()
    expect(box(frame, "root")).to_be_visible()
    frame.get_by_text("Open 1 node").click()
    expect(box(frame, "double")).to_be_visible()
    expect(output.locator(".nbv-crumb")).to_have_text(["other", "If then_branch", "Twice function"])


def test_python_moves_the_pane_and_errors_show_in_the_widget(show, notebook):
    output = show("view")
    frame = pane(output)
    notebook.evaluate("view.show('model.h.3.mlp')")
    expect(box(frame, "model.h.3.mlp.fc:up")).to_be_visible()
    output.get_by_role("searchbox").fill("model.h.3.atnn")
    expect(output.get_by_role("listbox")).to_have_text("No match")
    output.get_by_role("searchbox").press("Enter")
    expect(output.get_by_role("alert")).to_contain_text("Did you mean 'model.h.3.attn'")


def test_marks_have_signs_and_picking_an_entry_moves_both_panes(show, notebook):
    output = show("comparison")
    before, after = pane(output, 0), pane(output, 1)
    expect(before.locator("[data-mark=removed] .badge")).to_have_text(["\N{MINUS SIGN}"] * 3)
    expect(after.locator("[data-mark=added] .badge")).to_have_text(["+"])
    expect(box(before, "model.h.0.mlp.act:tanh")).to_be_in_viewport()

    output.get_by_role("button", name="Next").click()
    expect(box(before, "model.h.1.mlp.act:tanh")).to_be_in_viewport()
    box(after, "model.h.1.mlp.act:gelu").click()
    expect(output.locator(".nbv-card")).to_contain_text("fuse_activations")
    assert notebook.evaluate("both.selection.mark") == "added"

    output.locator(".nbv-entry", has_text="Gemm").click()
    for frame in (before, after):
        expect(frame.locator("[data-box='head:project'][data-mark]")).to_be_in_viewport()


def test_markup_in_names_stays_text(show):
    output = show("markup")
    output.locator(".nbv-entry", has_text=MARKUP).last.click()
    frame = pane(output, 1)
    box(frame, MARKUP).click()
    expect(output.locator(".nbv-card")).to_contain_text(MARKUP)
    expect(output.locator("img[src=x], #bold")).to_have_count(0)
    output.get_by_role("button", name="Netron's panel").click()
    expect(frame.locator("#sidebar")).to_contain_text(MARKUP)
    expect(frame.locator("img[src=x], #bold")).to_have_count(0)


@pytest.mark.parametrize("target", ["canvas", "node", "button", "heading"])
def test_keys_do_not_reach_the_notebook(show, notebook, target):
    output = show("view")
    frame = pane(output)
    if target == "canvas":
        frame.locator("#target").click(position={"x": 30, "y": 30})
    elif target == "node":
        box(frame, "head:project").click()
    elif target == "heading":
        output.locator(".nbv-size").click()
    else:
        output.get_by_role("button", name="other").click()
        expect(box(frame, "choice")).to_be_visible()
    notebook.page.keyboard.type("ddab")
    assert notebook.evaluate("1") == 1  # a round trip, so that any shortcut has run
    assert notebook.cell_count() == len(CELLS)


def test_drawing_does_not_take_the_keyboard_from_a_cell(show, notebook):
    frame = pane(show("view"))
    notebook.command("notebook:enter-edit-mode")
    notebook.evaluate("view.show('model.h.2')")
    expect(box(frame, "model.h.2:residual")).to_be_attached()
    expect(notebook.page.locator(".jp-Cell.jp-mod-active .cm-content")).to_be_focused()


def test_the_pane_follows_the_theme_live(show, notebook):
    frame = pane(show("view"))
    edge = frame.locator(".edge-path").first
    for theme, paper, ink in [("Dark", 64, 136), ("Light", 255, 0)]:
        notebook.set_theme(theme)
        expect(frame.locator("#target")).to_have_css("background-color", f"rgb({paper}, {paper}, {paper})")
        expect(edge).to_have_css("stroke", f"rgb({ink}, {ink}, {ink})")


def test_an_embedded_pane_takes_a_new_viewer_while_it_is_hidden(show, notebook):
    output = show("embedded")
    notebook.evaluate("1", after="embedded.viewer = View({'m': stack()})")
    expect(output.locator("iframe")).to_have_count(1)
    notebook.evaluate("1", after="tabs.selected_index = 1")
    assert box(pane(output), "[model.h.*]").bounding_box()["width"] > 50
    notebook.evaluate("1", after="embedded.viewer = comparison()")
    expect(pane(output, 1).locator("[data-mark=added]")).to_have_count(1)


def test_a_saved_notebook_keeps_the_story_and_a_picture(show, notebook):
    pane(show("comparison"))
    notebook.command("docmanager:save")
    output = json.loads(notebook.path.read_text())["cells"][list(CELLS).index("comparison")]["outputs"][0]
    html = "".join(output["data"]["text/html"])
    assert "Gelu" in html
    assert "data:image/svg+xml" in html


def test_a_view_outlasts_a_busy_kernel_a_reload_and_a_restart(open_notebook, tmp_path):
    flag = tmp_path / "drawn"
    wait = f"import os, time\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.1)"
    notebook = open_notebook([f"{SETUP}\ndisplay(View({{'m': stack()}}))\n{wait}"])
    notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    output = notebook.page.locator(".jp-OutputArea")
    box(pane(output), "head:project").click()
    expect(output.get_by_text("Waiting for the kernel")).to_be_visible()
    flag.touch()
    expect(output.locator(".nbv-card")).to_contain_text("head.weight")
    expect(output.locator(".nbtools-saved")).to_be_hidden()

    notebook.reload()
    expect(box(pane(output), "[model.h.*]")).to_be_visible()

    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    notebook.reload()
    expect(output.get_by_text("Folded: model.h.*")).to_be_visible()
    expect(output.get_by_text("model not found")).to_be_hidden()
