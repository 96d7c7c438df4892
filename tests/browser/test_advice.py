"""An error in a cell and in a widget, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

CELLS = [
    """
import sys
import nbtools as nb
from tests.widgets.files import silu_file
from pathlib import Path

try:
    nb.load("out/models/caught")
except nb.Error:
    pass
nb.workbench(nb.load(silu_file(Path("advice.onnx"))))
""",
    "name = 'out/models/<b>gone</b>'\nnb.load(name)",
    "%tb",
    "1 / 0",
]


@pytest.fixture(scope="module")
def notebook(open_notebook):
    return open_notebook(CELLS)


def test_a_widget_names_the_tab_and_the_field(notebook):
    bench = notebook.run(0)
    bench.locator('[data-key="tab Diagnose"]').click()
    bench.locator('[data-key="Locate"][aria-disabled="false"]').click()
    expect(bench.get_by_role("alert")).to_contain_text("Surgeries tab, or name another ONNX model in the Reference")
    expect(bench.locator("summary", has_text="Traceback")).to_have_count(0)


def test_an_error_shows_its_message_and_line_and_folds_the_rest(notebook):
    output = notebook.run(1, may_fail=True)
    message = output.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    expect(message).to_contain_text("Error: out/models/<b>gone</b> does not exist. Check the path")
    expect(message).to_contain_text("line 2: nb.load(name)")
    expect(message).not_to_contain_text("reading.py")
    frames = output.locator("details pre")
    expect(frames).to_be_hidden()
    output.get_by_text("Traceback", exact=True).click()
    expect(frames).to_be_visible()
    expect(frames).to_contain_text("reading.py")
    # This is what %debug opens.
    assert notebook.evaluate("sys.last_traceback is not None and isinstance(sys.last_value, nb.Error)")
    expect(notebook.run(2, may_fail=True)).to_contain_text("reading.py")
    other = notebook.run(3, may_fail=True)
    expect(other).to_contain_text("Traceback (most recent call last)")
    expect(other.locator("details")).to_have_count(0)
