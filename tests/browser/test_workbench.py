"""The workbench in a real JupyterLab."""

import json

import pytest
from playwright.sync_api import expect

import nbtools as nb
from tests.browser.lab import box, pane
from tests.widgets.files import silu_file

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b id=bold>'\""
SETUP = f"""
import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from tests.widgets.files import silu_file
from tests.widgets.mouse import until

silu_file("toy.onnx", module={MARKUP!r})
"""
OWN_SURGERY = f"""
@S.define
def endless(draft, label: str):
    {MARKUP!r}
    until(lambda: progress.report(label))
"""
CELLS = {
    "setup": SETUP,
    "empty": "bench = nb.workbench(); bench",
    "file": "s = nb.load('toy.onnx'); bench = nb.workbench(s); bench",
    "own surgery": OWN_SURGERY,
    "optimize": "s.optimize()",
}


@pytest.fixture(scope="module")
def notebook(open_notebook):
    opened = open_notebook(list(CELLS.values()))
    opened.run(0)
    return opened


@pytest.fixture
def run(notebook):
    """Runs a cell. Afterwards, nothing may have thrown, become markup or left Jupyter's port."""
    yield lambda name: notebook.run(list(CELLS).index(name))
    expect(notebook.page.locator("#bold, img[src=x]")).to_have_count(0)
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.evaluate("0", after="bench.close()")
    assert notebook.take_errors() == []
    assert notebook.hosts == {notebook.lab.host}


def button(bench, key):
    return bench.locator(f"[data-key={json.dumps(key)}]")


def start_endless_work(run):
    bench = run("file")
    run("own surgery")
    button(bench, "surgery endless").click()
    expect(bench.locator(".nbw-prose").first).to_have_text(MARKUP)
    bench.get_by_label("label").fill(MARKUP)
    bench.get_by_label("label").press("Enter")
    expect(bench.locator(".nbw-status")).to_contain_text(f"Previewing: {MARKUP}")
    return bench


def start_cell(notebook, name):
    """Run a cell and do not wait for it."""
    notebook.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {list(CELLS).index(name)}")
    notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")


def test_preview_apply_and_undo_by_mouse_stay_in_step_with_python(notebook, run):
    bench = run("file")
    expect(button(bench, "surgery fuse_norms").locator("[data-fits=false]")).to_contain_text("no layer norm")
    button(bench, "surgery fuse_activations").click()
    button(bench, "Preview").click()
    expect(bench.locator(".nbw-good")).to_contain_text("Matches the file as opened")
    expect(bench.locator(".nbv-entry").first).to_contain_text(MARKUP)
    expect(pane(bench, 0).locator("[data-mark=removed]")).to_have_count(2)
    expect(pane(bench, 1).locator("[data-mark=added]")).to_have_count(1)

    button(bench, "Apply").click()
    expect(bench.locator(".nbw-code")).to_contain_text("s.apply(step)")
    assert notebook.evaluate("len(s.history)") == 1
    button(bench, "Undo").click()
    expect(button(bench, "history 0")).to_have_attribute("aria-current", "true")
    assert notebook.evaluate("len(s.history)") == 0

    notebook.evaluate("0", after="s.redo()")
    expect(button(bench, "history 1")).to_have_attribute("aria-current", "true")
    button(bench, "tab Graph").click()
    expect(bench.locator("iframe")).to_have_count(1)
    expect(pane(bench).get_by_text("QuickGelu", exact=True)).to_be_visible()


def test_an_error_and_then_an_export_and_a_prompt_by_mouse(notebook, run):
    bench = run("empty")
    bench.get_by_label("A hub id").fill(f"{MARKUP}.onnx")
    button(bench, "Open").click()
    expect(bench.get_by_role("alert")).to_contain_text(MARKUP)

    button(bench, "List them").click()
    button(bench, "tiny gpt2").click()
    switch = bench.get_by_role("switch", name="grouped_heads")
    switch.click()
    expect(switch).not_to_be_checked()
    button(bench, "Run all").click()
    button(bench, "tab Try").click()
    bench.get_by_label("Prompts").fill(MARKUP)
    bench.get_by_label("New tokens").fill("2")
    button(bench, "Compare with PyTorch").click()
    expect(bench.get_by_alt_text("The parity plot").first).to_be_visible()
    expect(bench.locator(".nbw-code")).to_contain_text(f"s.parity({MARKUP!r}, max_new_tokens=2)")
    assert notebook.evaluate("[bench.session.bundle.origin.family, bench.session.record.patches]") == ["decoder", []]


def test_cancel_stops_the_work_and_the_session_goes_on(run):
    bench = start_endless_work(run)
    button(bench, "Cancel").click()
    expect(bench.locator(".nbw-status")).to_have_text("Cancelled.")
    button(bench, "Optimize").click()
    expect(button(bench, "history 1")).to_have_attribute("aria-current", "true")


def test_a_cell_waits_for_the_work_and_an_interrupt_cancels_that(notebook, run):
    bench = start_endless_work(run)
    start_cell(notebook, "optimize")
    expect(notebook.page.get_by_text("Waiting for the widget's work")).to_be_attached()
    expect(button(bench, "history 1")).to_have_count(0)
    notebook.command("notebook:interrupt-kernel")
    expect(button(bench, "history 1")).to_have_attribute("aria-current", "true")
    expect(button(bench, "Cancel")).to_have_count(0)


def test_keys_stay_out_of_the_notebook(notebook, run):
    bench = run("empty")
    button(bench, "open toy.onnx").click()
    expect(button(bench, "history 0")).to_be_visible()
    notebook.page.keyboard.type("dd")
    assert notebook.cell_count() == len(CELLS)


def test_a_reopened_notebook_shows_what_was_clicked(open_notebook):
    other = open_notebook([SETUP + CELLS["file"]])
    bench = other.run(0)
    button(bench, "Optimize").click()
    expect(bench.locator(".nbtools-saved")).to_contain_text("s.optimize()")
    other.evaluate("0", after="bench.close()")
    other.reload()
    expect(other.page.locator(".nbtools-saved").get_by_text("rewrote 1 of 1")).to_be_visible()


def test_a_report_draws_its_plot_and_panes_with_no_network(tab, tmp_path):
    session = nb.load(silu_file(tmp_path / "toy.onnx"))
    session.optimize()
    tab.page.goto(session.report(tmp_path / "report.html").as_uri())
    assert tab.page.get_by_alt_text("The parity plot").evaluate("image => image.naturalWidth") > 0
    tab.page.locator("iframe").first.scroll_into_view_if_needed()
    expect(pane(tab.page, 0).locator("[data-mark=removed]")).to_have_count(2)
    assert (tab.errors, tab.hosts) == ([], set())


def test_a_name_field_completes_and_takes_the_selected_node(notebook, run):
    bench = run("file")
    button(bench, "tab Graph").click()
    pane(bench)
    notebook.evaluate("0", after="bench.widget.panes.viewer.show(node='curve')")
    box(pane(bench), "product").click()
    expect(bench.locator(".nbw-panes")).to_contain_text("product")
    button(bench, "tab Surgeries").click()
    button(bench, "surgery rewire").click()
    button(bench, "use rewire.node").click()
    expect(bench.locator("[name='rewire.node']")).to_have_value("product")
    bench.locator("[name='rewire.index']").fill("1")
    value = bench.locator("[name='rewire.value']")
    value.press_sequentially("IDD")
    assert value.evaluate("field => [...field.list.options].map((option) => option.value)") == ["hidden"]
    value.fill("hidden")
    value.press("Enter")
    expect(bench.locator(".nbw-bad")).to_contain_text("The cause is step 1, rewire")

    button(bench, "surgery cut").click()
    outputs = bench.locator("[name='cut.outputs']")
    outputs.press_sequentially("hidden, ga")
    assert outputs.evaluate("field => [...field.list.options].map((option) => option.value)") == ["hidden, gate"]
