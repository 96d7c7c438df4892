"""Searching, numbers, overlays and edits in a real JupyterLab. One kernel serves them all."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import nbtools as nb
from tests.browser.lab import box, pane
from tests.models import exported
from tests.widgets.files import silu_file

pytestmark = pytest.mark.browser

MARKUP = "<b id=bold>"
SETUP = """
import onnx_ir as ir
import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.diff import compare
from nbtools.graph.view import View
from tests.graph.stacks import *
from tests.widgets.files import silu_file

def toy():
    return nb.load(silu_file("debugged.onnx"))

tall = stack(12)
node_named(tall, "head:project").attributes["ids"] = ir.AttrInt64s("ids", range(2500))
"""
CELLS = {
    "setup": SETUP,
    "search": "view = View({'decoder': tall, 'other': branching()}); view",
    "comparison": "view = compare({'m': stack()}, {'m': stack(fused=True)}).view(); view",
    "toy": "s = toy(); view = s.view(); view",
    "inspected": "view = toy().inspect(x=[[1, -2], [float('nan'), 3]]).view(); view",
    "gpt2": "s = nb.load('gpt2'); s.apply(S.multi_head_attention()); view = s.view(); view",
    "workbench": "s = toy(); view = nb.workbench(s); view",
}


@pytest.fixture(scope="module")
def notebook(open_notebook, lab):
    exported("gpt2")[1].save(lab.folder / "gpt2")
    opened = open_notebook(list(CELLS.values()))
    opened.run(0)
    return opened


@pytest.fixture
def show(notebook):
    """Runs a cell afresh. Afterwards, nothing may have thrown, become markup or left Jupyter's port."""
    yield lambda name: notebook.run(list(CELLS).index(name))
    expect(notebook.page.locator("#bold")).to_have_count(0)
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.evaluate("0", after="view.widget.close()")
    assert notebook.take_errors() == []
    assert notebook.hosts == {notebook.lab.host}


def press(output, name, role="button"):
    output.locator(".nbv-viewer").get_by_role(role, name=name, exact=True).click()


def find(output, text):
    output.get_by_role("searchbox").fill(text)
    output.get_by_role("searchbox").press("Enter")


def expect_centred(frame, selector):
    distance = """element => {
        const [own, pane] = [element, document.getElementById('target')].map((one) => one.getBoundingClientRect());
        const [across, down] = [own.left + own.right - pane.right, own.top + own.bottom - pane.bottom];
        return Math.hypot(across, down) / 2;
    }"""
    selected = frame.locator(f"{selector}.select")
    expect(selected).to_be_in_viewport()
    assert any(selected.evaluate(distance) < 20 or selected.page.wait_for_timeout(100) for _ in range(50))


def test_matches_come_as_one_types_and_are_picked_by_mouse_or_keyboard(show, notebook):
    output = show("search")
    frame, matches = pane(output), output.get_by_role("listbox").get_by_role("option")
    output.get_by_role("searchbox").press_sequentially("7.mlp.act")
    expect(matches.first).to_contain_text("model.h.7.mlp.act")
    matches.filter(has_text="node").filter(has_text="tanh").click()
    expect_centred(frame, "[data-box='model.h.7.mlp.act:tanh']")

    output.get_by_role("searchbox").fill("past.1")
    expect(matches).to_have_text([re.compile(rf"input\s*past\.{index}float32") for index in (1, 10, 11)])
    for key in ("ArrowDown", "Enter"):
        notebook.page.keyboard.press(key)
    expect_centred(frame, "[data-port='past.10']")
    assert notebook.evaluate("[view.selection.name, view.selection.op_type]") == ["past.10", "Input"]

    find(output, "doubl")
    expect_centred(frame, "[data-box=double]")
    assert notebook.cell_count() == len(CELLS)


def test_weights_and_long_attributes_can_be_read_without_a_run(show):
    output = show("search")
    card = output.locator(".nbv-card")
    find(output, "head.weight")
    expect(card.get_by_role("img", name="Histogram")).to_be_visible()
    expect(card.locator(".nbv-heat-map [fill-opacity]")).to_have_count(16 * 16)
    box(pane(output), "head:project").click()
    expect(card).to_contain_text("997, 998, 999] (elements 1 to 1,000 of 2,500)")
    card.get_by_label("Page of ids").fill("3")
    card.get_by_label("Page of ids").press("Enter")
    expect(card).to_contain_text("2498, 2499]")


def test_a_comparison_has_the_search(show):
    output = show("comparison")
    output.get_by_role("searchbox").fill("2.mlp.act:erf")
    output.get_by_role("option").filter(has_text="only before").first.click()
    expect_centred(pane(output, 0), "[data-box='model.h.2.mlp.act:erf']")
    expect(box(pane(output, 1), "model.h.2.mlp.act:gelu")).to_be_attached()


def test_an_edge_and_an_input_of_an_inspection_show_their_numbers(show):
    output = show("inspected")
    frame, card = pane(output), output.locator(".nbv-card")
    edge = frame.locator("[data-edge=gate]")
    middle = """path => {
        const { x, y } = path.getPointAtLength(path.getTotalLength() / 3).matrixTransform(path.getScreenCTM());
        return { x, y };
    }"""
    frame.locator("body").click(position=edge.evaluate(middle), force=True)
    expect(card.locator(".nbv-top")).to_contain_text("gate")
    expect(card.locator(".nbv-alarm")).to_have_text("2 NaN, 0 infinite")
    frame.locator("[data-port=x]").click()
    expect(card).to_contain_text("-2 to 3")
    card.locator(".nbv-heat-map .nbv-negative").hover()
    expect(card.locator(".nbv-readout")).to_have_text("0, 1: -2")
    card.locator(".nbv-heat-map").press("ArrowLeft")
    expect(card.locator(".nbv-readout")).to_contain_text("0, 0: ")


def test_a_typed_prompt_shows_attention_by_head_and_the_cache_filling(show, notebook):
    output = show("gpt2")
    card = output.locator(".nbv-card")
    output.get_by_label("Prompt").fill(MARKUP)
    output.get_by_label("New tokens").fill("3")
    press(output, "Run")
    expect(output.locator(".nbv-tokens")).to_have_text(MARKUP)
    tokens = notebook.evaluate("view.numbers.step.tokens", after=f"weights = s.inspect({MARKUP!r}).attention")

    find(output, "h.1.attn MultiHeadAttention")
    expect(card.locator(".nbv-heat-map text")).to_have_text(tokens * 2)
    card.get_by_role("slider", name="head").press("ArrowRight")
    expected = np.ravel(notebook.evaluate("weights('transformer.h.1.attn')[0, 1].tolist()"))
    opacities = "cells => cells.map((cell) => Number(cell.getAttribute('fill-opacity')))"
    cells = card.locator(".nbv-heat-map [fill-opacity]")

    def is_shown():
        drawn = cells.evaluate_all(opacities)
        return len(drawn) == len(expected) and np.allclose(drawn, expected, atol=1e-4)

    assert any(is_shown() or notebook.page.wait_for_timeout(100) for _ in range(300))

    find(output, "present.1.key")
    for step in range(3):
        expect(output.locator(".nbv-cache")).to_have_text(f"KV cache: {len(tokens) + step} positions")
        expect(card.locator(".nbv-fact").first).to_have_text(re.compile(rf"float32\[1, \d+, {len(tokens) + step}, "))
        if step < 2:
            press(output, "Next step")
    expect(output.get_by_role("button", name="Next step")).to_be_disabled()

    find(output, "logits")
    expect(card).to_contain_text("against logits in the model before the steps")


def test_overlays_colour_and_label_the_boxes_beside_a_sortable_table(show, notebook):
    output = show("gpt2")
    frame, rows = pane(output), output.locator(".nbv-modules tbody .nbv-name")
    blocks = frame.locator("[data-box='[transformer.h.*]']")
    for name, title in [
        ("time", "Time"),
        ("bytes", "Bytes"),
        ("range", "magnitude"),
        ("error", "error"),
        ("flops", "op"),
    ]:
        output.get_by_label("Overlay").select_option(name)
        expect(output.locator(".nbv-legend .nbv-what")).to_contain_text(title)
        folded = notebook.evaluate("view.overlay.format_number(view.overlay.by_module['transformer.h'])")
        expect(blocks.locator(".measure")).to_have_text(folded)
    swatch = output.locator(f".nbv-swatch[data-level='{blocks.get_attribute('data-level')}']")
    colour = swatch.evaluate("swatch => getComputedStyle(swatch).backgroundColor")
    expect(blocks.locator("> .node-item-type > path").first).to_have_css("fill", colour)

    names = rows.all_inner_texts()
    assert names[:2] == ["transformer", "transformer.h"]
    output.get_by_role("button", name="Module or node").click()
    expect(rows.first).to_have_text(min(names))
    press(output, "transformer.h.1.mlp")
    expect(output.locator(".nbv-trail .nbv-crumb").last).to_have_text("mlp")
    expect(frame.locator("[data-box*='h.1.mlp.c_fc'] .measure").first).to_contain_text("FLOP")
    output.get_by_label("Overlay").select_option("")
    expect(frame.locator(".measure")).to_have_count(0)


def test_an_edit_is_completed_refused_previewed_applied_and_undone(show, notebook):
    output = show("toy")
    frame, card = pane(output), output.locator(".nbv-card")
    box(frame, "product").click()
    press(output, "Edit", "tab")
    press(output, "Rewire")
    card.get_by_role("textbox").fill(MARKUP)
    press(output, "Preview")
    expect(card.get_by_role("alert")).to_contain_text(f"Unknown value '{MARKUP}'")

    card.get_by_role("textbox").fill("ga")
    card.get_by_role("listbox").get_by_role("option", name="gate").click()
    expect(card.locator(".nbv-code")).to_have_text("s.apply(S.rewire('product', 0, 'gate'))")
    press(output, "Preview")
    expect(output.locator(".nbv-preview .nbv-bad")).to_be_visible()
    expect(pane(output, 1).locator("[data-box=product][data-mark]")).to_be_visible()
    press(output, "Discard")
    expect(card.get_by_role("textbox")).to_have_value("gate")
    assert notebook.evaluate("len(s.history)") == 0

    press(output, "Preview")
    press(output, "Apply")
    expect(output.get_by_role("button", name="Undo")).to_be_visible()
    expect(output.locator("iframe")).to_have_count(1)
    expect(frame.locator("[data-box=product].select")).to_be_in_viewport()
    assert notebook.evaluate("[value.name for value in view.selection.nodes[0].inputs]") == ["gate", "gate"]
    press(output, "Undo")
    expect(output.get_by_role("button", name="Redo")).to_be_visible()
    assert notebook.evaluate("len(s.history)") == 0


def test_the_workbench_records_an_edit_from_its_graph_tab(show, notebook):
    output = show("workbench")
    output.get_by_role("tab", name="Graph").click()
    frame = pane(output)
    frame.locator("[data-port=x]").click()
    press(output, "Edit", "tab")
    press(output, "Rename")
    output.get_by_label("New name").fill(MARKUP)
    output.get_by_label("New name").press("Enter")
    expect(output.locator(".nbv-preview .nbv-good")).to_be_visible()
    press(output, "Apply")
    expect(frame.locator("[data-port]").first).to_have_attribute("data-port", MARKUP)
    expect(output.locator(".nbw-code")).to_contain_text("S.rename")
    assert notebook.evaluate("view.code").splitlines()[-1] == f"s.apply(S.rename({{'x': '{MARKUP}'}}))"
    output.locator("[data-key=Undo]").click()
    expect(frame.locator("[data-port=x]")).to_be_visible()


def test_overlays_work_in_the_offline_report(tab, tmp_path):
    tab.page.goto(nb.load(silu_file(tmp_path / "toy.onnx")).report(tmp_path / "report.html").as_uri())
    page, frame = tab.page, pane(tab.page)
    page.get_by_label("Overlay").select_option("flops")
    expect(frame.locator("[data-box=project] .measure")).to_contain_text("FLOP")
    expect(page.locator(".nbv-modules")).to_contain_text("100%")
    page.get_by_label("Overlay").select_option("error")
    expect(page.get_by_role("alert")).to_contain_text("needs a reference")
    expect(page.get_by_label("Overlay")).to_have_value("flops")
    press(page, "act")
    box(frame, "curve").click()
    expect(page.locator(".nbv-card")).to_contain_text("Sigmoid")
    assert (tab.errors, tab.hosts) == ([], set())
