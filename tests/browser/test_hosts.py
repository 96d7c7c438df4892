"""The workbench and a view outside JupyterLab: in Notebook 7, in Voilà, and from the command line.

Every Jupyter page of the browser tests is behind a base URL, so the other files cover that for JupyterLab.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from matplotlib import get_cachedir
from playwright.sync_api import expect

from tests.browser.lab import REPOSITORY, Notebook, Tab, box, pane
from tests.widgets.files import silu_file
from tests.widgets.mouse import until

pytestmark = pytest.mark.browser

CELLS = [
    "import nbtools as nb; from tests.widgets.files import silu_file; nb.view(silu_file('hosted.onnx'))",
    "nb.workbench()",
]
AWKWARD_NAME = """it's a "<b id=bold>$x" 模型.onnx"""


@pytest.fixture
def online_tab(browser):
    opened = Tab(browser)
    yield opened
    opened.close()


def click(bench, *keys):
    for key in keys:
        bench.locator(f'[data-key="{key}"]').click()


def use_view(view):
    view.scroll_into_view_if_needed()
    box(pane(view), "product").click()
    view.get_by_role("button", name="Run", exact=True).click()
    expect(view.locator(".nbv-histogram")).to_be_visible()


def use_workbench(bench):
    click(bench, "surgery fuse_activations", "Preview")
    bench.locator(".nbv-stage").scroll_into_view_if_needed()
    expect(pane(bench, 0).locator("[data-mark=removed]")).to_have_count(2)
    expect(bench.locator(".nbw-good")).to_contain_text("Matches the file as opened")
    click(bench, "Apply")
    expect(bench.locator(".nbw-code")).to_contain_text("s.apply(step)")


def test_notebook_7(browser, lab):
    notebook = Notebook(browser).open(lab, CELLS, in_notebook_7=True)
    try:
        assert notebook.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
        use_view(notebook.run(0).locator(".nbv-viewer"))
        bench = notebook.run(1)
        click(bench, "open hosted.onnx")
        use_workbench(bench)
        notebook.page.keyboard.type("ddab")
        assert (notebook.evaluate("1"), notebook.cell_count()) == (1, len(CELLS))
        assert notebook.hosts == {lab.host}
    finally:
        notebook.close()


def test_voila(online_tab, lab):
    page = online_tab.page
    page.goto(f"{lab.url}voila/render/{lab.write_notebook(CELLS).name}?token={lab.token}&theme=dark")
    use_view(page.locator(".nbv-viewer.nbv-dark").first)
    bench = page.locator(".nbw-root")
    click(bench, "open hosted.onnx")
    use_workbench(bench)
    for fallback in page.locator(".nbtools-saved").all():
        expect(fallback).to_be_hidden()
    page.goto("about:blank")  # On leaving, Voilà shuts its kernel down.


@contextmanager
def serving(folder, *arguments):
    """Run a command in `folder`, which is also its home and holds its temporary files, and end it with Ctrl-C.

    Gives the address that it printed, and the one that it handed to the browser.
    """
    opened = folder.with_name("opened.txt")
    opened.unlink(missing_ok=True)
    own = {"HOME": str(folder), "TMPDIR": str(folder), "PYTHONPATH": str(REPOSITORY)}
    own |= {"MPLCONFIGDIR": str(get_cachedir()), "BROWSER": f"sh -c {shlex.quote(f'echo $0 > {opened}')} %s"}
    inherited = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    before = set(folder.rglob("*"))
    command = [sys.executable, "-m", "nbtools", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=inherited | own, **pipes) as process:
        try:
            printed = re.search(r"http://127\.0\.0\.1:\d+/\?token=\w{48}$", process.stdout.readline())
            assert printed, process.stderr.read()
            until(lambda: opened.exists() and opened.read_text())
            yield printed[0], opened.read_text().strip()
        finally:
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors) == (0, "")
    assert set(folder.rglob("*")) == before


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my models").mkdir()
    return silu_file(tmp_path / "my models" / AWKWARD_NAME).parent


def test_the_view_command_serves_only_those_who_have_the_token(online_tab, folder):
    page = online_tab.page
    with serving(folder, "view", AWKWARD_NAME) as (url, opened):
        assert urlsplit(url).query not in opened
        for wrong in (url.partition("?")[0], f"{url}0", url.replace("/?token=", "/channel?token=é")):
            assert page.request.get(wrong).status == 403
        page.goto(opened)
        expect(page).to_have_title(AWKWARD_NAME)
        use_view(page.locator(".nbv-viewer"))
    expect(page.locator("#notice")).to_contain_text("run it again")
    assert (online_tab.errors, online_tab.hosts) == ([], {urlsplit(url).netloc})


def test_the_workbench_command_keeps_its_session_over_a_reload(online_tab, folder):
    page, array = online_tab.page, folder / "x.npy"
    np.save(array, np.ones((7, 2), np.float32))
    with serving(folder, "workbench") as (url, _):
        page.goto(url)
        page.get_by_role("button", name=AWKWARD_NAME).click()
        use_workbench(page)
        page.reload()
        expect(page.locator('[data-key="history 1"]')).to_have_attribute("aria-current", "true")
        expect(pane(page, 1).locator("[data-mark=added]")).to_have_count(1)
        expect(page.locator("#bold")).to_have_count(0)
        click(page, "tab Try")
        page.locator("input[type=file]").set_input_files(array)
        expect(page.locator(".nbw-file")).to_contain_text("float32")
        click(page, "Run")
        expect(page.locator(".nbw-result").first).to_contain_text("[7, 2]")
    expect(page.locator('[data-key="Undo"]')).to_be_disabled()
    assert (online_tab.errors, online_tab.hosts) == ([], {urlsplit(url).netloc})
