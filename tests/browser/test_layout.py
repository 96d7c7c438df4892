"""The widgets at any width and by keyboard, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import LAPTOP, box, pane

pytestmark = pytest.mark.browser

SETUP = """
import ipywidgets
import nbtools as nb
from nbtools.graph.diff import compare
from nbtools.graph.view import View
from tests.graph.stacks import *
from tests.widgets.files import silu_file

def comparison():
    after = stack(fused=True)
    for number, node in enumerate(after.graph):
        node.attributes[f"mark_{number}"] = ir.AttrInt64(f"mark_{number}", 1)
    return compare({"decoder": stack()}, {"decoder": after}).view()
"""
CELLS = {
    "setup": SETUP,
    "view": "view = View({'decoder': stack()}); view",
    "comparison": "both = comparison(); both",
    "workbench": "bench = nb.workbench(nb.load(silu_file('layout.onnx'))); bench",
    "row": "ipywidgets.HBox([nb.workbench().widget, View({'decoder': stack()}).widget])",
}
# How far the middle of an element is from the middle of its pane, across and down.
OFFSET = """element => {
    const { left, top, width, height } = element.getBoundingClientRect();
    const { clientWidth, clientHeight } = document.getElementById("target");
    return [left + (width - clientWidth) / 2, top + (height - clientHeight) / 2].map(Math.abs);
}"""
FOCUSED = """() => {
    const focused = document.activeElement;
    const { outlineStyle, outlineWidth } = getComputedStyle(focused);
    const isMarked = focused.tagName === "IFRAME" || (outlineStyle !== "none" && outlineWidth !== "0px");
    return { key: focused.dataset.key ?? focused.name ?? "", isMarked, isInside: focused.matches(".nbw-root *") };
}"""


@pytest.fixture(scope="module")
def notebook(open_notebook):
    opened = open_notebook(list(CELLS.values()))
    opened.run(0)
    return opened


@pytest.fixture
def show(notebook):
    yield lambda name: notebook.run(list(CELLS).index(name))
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.resize(LAPTOP["width"])
    assert notebook.take_errors() == []


def wait_until(notebook, condition):
    """Poll `condition`, which follows a resize or a scroll that has no event to wait for."""
    for _ in range(200):
        if condition():
            return
        notebook.page.wait_for_timeout(50)
    assert condition()


def tab_to(page, key):
    """Press Tab until the button or the field `key` has the focus. Returns the stops, which all have to show it."""
    stops = []
    while not stops or stops[-1] != key:
        page.keyboard.press("Tab")
        focused = page.evaluate(FOCUSED)
        assert focused["isMarked"] or not focused["isInside"], focused
        stops.append(focused["key"])
        assert len(stops) < 80, stops
    return stops


def test_the_workbench_stacks_by_its_own_width(show, notebook):
    bench = show("workbench")
    expect(bench.locator(".nbw-purpose").first).to_have_text("Make it faster")
    for key in ("surgery fuse_activations", "Preview"):
        bench.locator(f'[data-key="{key}"]').click()
    expect(bench.locator("iframe")).to_have_count(2)
    root = bench.locator(".nbw-root")

    def is_stacked():
        before, after = (frame.bounding_box() for frame in bench.locator("iframe").all())
        assert min(before["width"], after["width"]) > 330
        assert root.evaluate("root => root.scrollWidth <= root.clientWidth")
        return after["y"] > before["y"] + before["height"]

    for width, file_browser, stacks in [
        (1400, False, False),
        (960, True, True),
        (960, False, False),
        (700, False, True),
    ]:
        before = root.bounding_box()["width"]
        notebook.resize(width, file_browser=file_browser)
        wait_until(notebook, lambda before=before: root.bounding_box()["width"] != before)
        wait_until(notebook, lambda stacks=stacks: is_stacked() == stacks)

    bench.locator('[data-key="surgery quantize_weights"]').click()
    expect(bench.locator(".nbw-help")).not_to_have_count(0)
    notebook.resize(960, file_browser=True)  # The list then has other columns.
    expect(bench.locator('[data-key="surgery quantize_weights"]')).to_be_in_viewport(ratio=0.9)
    assert max(line.bounding_box()["height"] for line in bench.locator(".nbw-help").all()) < 20


def test_widgets_in_a_row_share_its_width(show):
    row = show("row")
    for widget in (".nbw-root", ".nbv-viewer"):
        expect(row.locator(widget).last).to_be_visible()
        assert row.locator(widget).last.bounding_box()["width"] > 400


def test_a_pane_centres_again_after_a_resize(show, notebook):
    notebook.resize(700)
    output = show("view")
    frame = pane(output)
    graph, node = frame.locator("#nodes"), frame.locator("[data-box='head:project']")
    for width in (1400, 700):
        notebook.resize(width)
        wait_until(notebook, lambda width=width: abs(frame.locator("html").evaluate("innerWidth") - width) < 300)
        wait_until(notebook, lambda: graph.evaluate(OFFSET)[0] < 3)

    box(frame, "head:project").click()
    expect(output.locator(".nbv-card")).to_be_visible()
    for width in (1400, 700):
        notebook.resize(width)
        expect(output.locator(".nbv-main")).to_have_css("display", "flex" if width > 1000 else "block")
        wait_until(notebook, lambda: max(node.evaluate(OFFSET)) < 3)


def test_previous_and_next_reach_other_entries_and_keep_them_in_sight(show, notebook):
    output = show("comparison")
    entries, current = output.locator(".nbv-entries"), output.locator('.nbv-entry[aria-current="true"]')
    notebook.evaluate("0", after="both.pick(0)")
    expect(output.locator(".nbv-place")).to_contain_text("1 of")
    for label, expected in [
        ("Previous", output.locator(".nbv-entry").last),
        ("Next", output.locator(".nbv-entry").first),
    ]:
        output.get_by_role("button", name=label).press("Enter")
        expect(expected).to_have_attribute("aria-current", "true")
        expect(current).to_be_in_viewport(ratio=0.9)
        expect(output.get_by_role("button", name=label)).to_be_focused()
        assert entries.evaluate("list => list.scrollHeight > list.clientHeight + 20")


def test_a_node_answers_again_after_netrons_panel(show):
    output = show("view")
    frame, card = pane(output), output.locator(".nbv-card")
    node, sidebar = box(frame, "head:project"), frame.locator("#sidebar")
    node.click()
    for close in (
        node.click,
        frame.locator("#sidebar-closebutton").click,
        lambda: output.page.keyboard.press("Escape"),
    ):
        output.get_by_role("button", name="Netron's panel").click()
        expect(frame.locator("#sidebar-closebutton")).to_be_focused()
        expect(card).to_be_hidden()
        close()
        expect(card).to_contain_text("head.weight")
        expect(card).to_be_visible()
        expect(sidebar).to_have_css("opacity", "0")


def test_a_surgery_by_keyboard_alone(show, notebook):
    bench, page = show("workbench"), notebook.page
    expect(bench.locator('[data-key="surgery simplify"]')).to_be_visible()
    bench.locator("xpath=ancestor::div[contains(@class, 'jp-CodeCell')]").focus()
    tab_to(page, "surgery simplify")
    for key in ("End", "Home", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(bench.locator('[data-key="surgery fuse_activations"]')).to_have_attribute("aria-current", "true")
    assert tab_to(page, "Preview") == ["Preview"]
    page.keyboard.press("Space")
    expect(bench.locator('[data-key="Apply"]')).to_have_attribute("aria-disabled", "false")
    tab_to(page, "Apply")
    page.keyboard.type("\nddab")
    expect(bench.locator(".nbw-code")).to_contain_text("s.apply(step)")
    assert notebook.cell_count() == len(CELLS)


def test_every_box_of_a_graph_by_keyboard_alone(show, notebook):
    output, keyboard = show("view"), notebook.page.keyboard
    frame = pane(output)
    output.locator(".nbv-crumb").focus()
    keyboard.press("Tab")
    expect(frame.locator("#target")).to_be_focused()
    keyboard.press("Home")
    reached = set()
    for _ in range(frame.locator("#nodes > .node").count()):
        focused = frame.locator("#nodes > .node:focus")
        expect(focused).to_have_css("outline-style", "dashed")
        reached.add(focused.get_attribute("aria-label"))
        keyboard.press("ArrowRight")
    assert reached == {each.get_attribute("aria-label") for each in frame.locator("#nodes > .node").all()}

    for key in ("End", "ArrowUp", "Enter"):
        keyboard.press(key)
    expect(output.locator(".nbv-card")).to_contain_text("head.weight")
    close = output.get_by_role("button", name="Close")
    for _ in ("zoom in", "zoom out", "close"):
        keyboard.press("Tab")
    expect(close).to_be_focused()
    expect(close).to_have_css("outline-style", "solid")
    expect(frame.locator("[data-box='head:project'].select")).to_be_attached()
    keyboard.press("Escape")
    expect(frame.locator("[data-box='head:project']")).to_be_focused()
    expect(output.locator(".nbv-card")).to_be_hidden()
