"""Runs the guided notebooks, from the folder that `nbtools lab` makes."""

from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from nbtools.cli.notebooks import FIRST, copy_notebooks

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))

# Five notebooks start from the same export. `nb.export` is `nb.stepwise(...).finish()`, which gives a new session
# on each call. The stages of that model are the subject of 01_gpt2, which runs them itself.
SHARE_EXPORT = """
import nbtools
if "export" not in vars(nbtools):
    def share(shared="distilbert/distilgpt2", export=nbtools.export, stepwise=nbtools.stepwise):
        stages = stepwise(shared)
        return lambda model, **more: stages.finish() if model == shared and not more else export(model, **more)
    nbtools.export = share()
"""

# Forgets all that a notebook has made. Only the imported modules and the shared export stay.
FORGET = """
import ipywidgets, matplotlib.pyplot, nbtools.surgery.definition
ipywidgets.Widget.close_all()
matplotlib.pyplot.close("all")
surgeries = nbtools.surgery.definition.SURGERIES
for name in [name for name, each in surgeries.items() if not each.is_built_in]:
    del surgeries[name]
get_ipython().reset()
__import__("gc").collect()
"""


@pytest.fixture(scope="module")
def kernel():
    """One for all, since a fresh one spends a third of a notebook's time on imports. The first notebook meets it so."""
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


def execute(notebook, kernel):
    if kernel.has_kernel and not run_sync(kernel.is_alive)():
        run_sync(kernel.restart_kernel)(now=True)
    client = NotebookClient(notebook, kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


def execute_code(code, kernel):
    execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), kernel)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_is_committed_without_outputs(path):
    assert not [cell for cell in nbformat.read(path, 4).cells if cell.get("outputs") or cell.get("execution_count")]


def test_the_first_links_to_all_the_others():
    text = NOTEBOOKS[0].with_name(FIRST).read_text()
    assert [path.name for path in NOTEBOOKS if f"({path.name})" not in text] == [FIRST]


def test_the_first_opens_with_three_routes():
    opening = nbformat.read(NOTEBOOKS[0].with_name(FIRST), 4).cells[0].source
    routes = {line.split("**")[1]: line.count(".ipynb)") for line in opening.splitlines() if line.startswith("| **")}
    assert routes == {"Ship": 3, "Debug": 3, "Learn": 3}


@pytest.mark.hub
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_from_top_to_bottom(path, tmp_path, kernel):
    folder = tmp_path / "mes carnets à moi"
    copy_notebooks(folder)
    notebook = nbformat.read(folder / path.name, 4)
    execute_code(f"__import__('os').chdir({str(folder)!r})", kernel)
    if '"distilbert/distilgpt2"' in "".join(cell.source for cell in notebook.cells):
        execute_code(SHARE_EXPORT, kernel)
    try:
        execute(notebook, kernel)
    finally:
        execute_code(FORGET, kernel)
    shown = "\n".join(
        out.get("data", {}).get("text/plain", "") for cell in notebook.cells for out in cell.get("outputs", [])
    )
    assert "Matches " in shown
    assert "Nothing to optimize" not in shown
    assert list(folder.glob("out/*"))
