"""In a real JupyterLab: old results, the place in the graph, a slow reload, and a kernel that is busy or has gone."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.lab import box, pane
from tests.browser.test_workbench import button

pytestmark = pytest.mark.browser

BENCH = """
import os
import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from tests.widgets.files import define_scale, silu_file
from tests.widgets.mouse import until

@S.define
def endless(draft, label: str):
    until(lambda: progress.report(label))

scale = define_scale()
s = nb.load(silu_file("state.onnx"))
bench = nb.workbench(s)
bench
"""
CELLS = [BENCH, "s.view()", "import numpy as np; nb.widgets.pointer(np.zeros((9, 90, 3), 'uint8'), print)"]
KERNEL = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
# The two races of a reload, made certain. JupyterLab's wait for an output's widget ends only when the widgets have
# been restored, and the page is held up for longer than anywidget waits for a widget's code.
SLOW_RELOAD = """if (window === top) {
    const [now, wait, createUrl] = [Date.now, setTimeout, URL.createObjectURL];
    let [ahead, isHeldUp] = [0, false];
    const paused = [];
    Date.now = () => now() + ahead;
    window.setTimeout = (callback, delay, ...rest) =>
        delay === 100 && !isHeldUp && new Error().stack.includes("get_model")
            ? paused.push(callback)
            : wait(callback, delay, ...rest);
    URL.createObjectURL = (blob) => {
        if (blob.type === "text/javascript" && !isHeldUp) {
            isHeldUp = true;
            wait(() => {
                for (const end = now() + 2100; now() < end; );
                ahead = 2000;
                window.pausedLookUps = paused.length;
                paused.forEach((resume) => resume());
            });
        }
        return createUrl(blob);
    };
}"""


@pytest.fixture(scope="module")
def notebook(open_notebook):
    return open_notebook(CELLS)


def notices(notebook):
    return notebook.page.locator(".nbtools-kernel")


def execute(notebook, code):
    """Run code, and do not wait for it."""
    notebook.page.evaluate(f"(code) => void {KERNEL}.requestExecute({{ code }}).done.catch(() => null)", code)


def test_a_result_turns_old_while_its_field_is_typed_in(notebook):
    bench = notebook.run(0)
    button(bench, "surgery scale").click()
    factor = bench.locator("[name='scale.factor']")
    factor.fill("2")
    for key in ("Preview", "Apply"):
        button(bench, key).click()
    expect(bench.get_by_text("Applied.")).to_be_visible()
    factor.press_sequentially("5")
    expect(bench.locator("[data-old=true]")).to_contain_text("Changed since: factor")
    expect(bench.get_by_text("Applied.")).to_have_count(0)
    expect(factor).to_be_focused()

    view = notebook.run(1)
    view.get_by_label("Inputs").fill("x=[[1, 2]]")
    view.get_by_role("button", name="Run").click()
    expect(view.locator(".nbv-steps")).to_contain_text("After step 1, scale")
    expect(view.get_by_text("Old:")).to_have_count(0)
    view.get_by_label("Inputs").fill("x=[[3, 4]]")
    expect(view.get_by_text("Changed since: Inputs")).to_be_visible()
    notebook.evaluate("0", after="s.undo()")
    expect(view.get_by_text("an earlier state")).to_be_visible()


def test_undo_leaves_the_graph_where_it_was_dragged(notebook):
    bench = notebook.run(0)
    notebook.evaluate("0", after="s.apply(S.fuse_activations())")
    button(bench, "tab Graph").click()
    frame = pane(bench)
    expect(frame.get_by_text("QuickGelu", exact=True)).to_be_visible()
    frame.locator("#target").evaluate("target => target.scrollBy(90, -40)")
    locate = "node => [node.getBoundingClientRect().x, node.getBoundingClientRect().y]"
    before = box(frame, "project").evaluate(locate)
    button(bench, "Undo").click()
    expect(frame.get_by_text("Sigmoid", exact=True)).to_be_visible()
    assert box(pane(bench), "project").evaluate(locate) == pytest.approx(before, abs=2)


def test_a_busy_kernel_is_waited_for(notebook):
    bench = notebook.run(0)
    execute(notebook, "until(lambda: os.path.exists('go on'))")
    button(bench, "Optimize").click()
    expect(bench.locator(".nbw-status")).to_contain_text("Waiting for the kernel")
    notebook.page.wait_for_timeout(1000)
    expect(notices(notebook)).to_have_count(0)
    (notebook.lab.folder / "go on").touch()
    expect(button(bench, "history 1")).to_have_attribute("aria-current", "true")
    expect(bench.locator(".nbw-status")).to_contain_text("s.optimize()")


def test_a_slow_reload_keeps_the_widget_alive(notebook):
    notebook.command("notebook:clear-all-cell-outputs")
    bench = notebook.run(0)
    notebook.context.add_init_script(SLOW_RELOAD)
    notebook.reload()
    button(bench, "Optimize").click()
    expect(button(bench, "history 1")).to_have_attribute("aria-current", "true")
    expect(bench.locator(".nbw-root")).to_have_count(1)
    expect(bench.locator(".nbtools-saved")).to_be_hidden()
    assert notebook.page.evaluate("pausedLookUps") > 0


def test_every_widget_says_that_the_kernel_has_died_and_stops_spinning(notebook):
    view = notebook.run(1)
    pane(view)
    expect(notebook.run(2).locator("svg")).to_be_attached()
    bench = notebook.run(0)
    process = notebook.evaluate("os.getpid()")
    button(bench, "surgery endless").click()
    bench.get_by_label("label").fill("working")
    button(bench, "Preview").click()
    expect(bench.locator(".nbw-spinner")).to_be_visible()
    os.kill(process, signal.SIGKILL)
    notebook.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(notices(notebook)).to_contain_text(["Run the notebook's cells again"] * 3)
    expect(bench.locator(".nbw-spinner, [aria-busy=true], [aria-disabled=false]")).to_have_count(0)
    expect(view.locator("button:enabled")).to_have_count(0)


@pytest.mark.parametrize(
    "ending",
    [f"{KERNEL}.restart()", f"jupyterapp.serviceManager.kernels._kernelAPIClient.restart({KERNEL}.id)"],
    ids=["restart", "restart from another window"],
)
def test_an_idle_widget_says_so_too_and_works_once_its_cell_has_run_again(notebook, ending):
    bench = notebook.run(0)
    button(bench, "Optimize").click()
    expect(button(bench, "history 1")).to_be_visible()
    expect(bench.locator(".nbtools-kernel")).to_have_count(0)
    notebook.page.evaluate(f"async () => {{ await {ending}; }}")
    expect(bench.locator(".nbtools-kernel")).to_contain_text("The kernel has gone")
    expect(bench.locator(".nbw-code")).to_contain_text("s.optimize()")


def test_a_shutdown_shows(notebook):
    bench = notebook.run(0)
    expect(button(bench, "Optimize")).to_be_enabled()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(bench.locator(".nbtools-kernel")).to_contain_text("The kernel has gone")
    expect(button(bench, "Optimize")).to_be_disabled()
