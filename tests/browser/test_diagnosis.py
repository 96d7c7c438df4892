"""The diagnosis panel in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import pane

pytestmark = pytest.mark.browser

CELL = """
import nbtools as nb
from nbtools import surgery as S
from tests.models import exported

s = exported("gpt2")[1]
s.apply(S.quantize_weights(bits=4))
bench = nb.workbench(s)
bench
"""


def test_a_click_on_a_bar_opens_that_module_in_netron(open_notebook):
    notebook = open_notebook([CELL])
    bench = notebook.run(0)
    for key in ("tab Diagnose", "Blame step 1"):
        bench.locator(f'[data-key="{key}"]').click()
    expect(pane(bench).get_by_text("MatMulNBits", exact=True)).to_be_visible()
    bench.locator('[data-key="bar transformer.wte"]').click()
    expect(pane(bench).get_by_text("GatherBlockQuantized", exact=True)).to_be_visible()
    expect(bench.locator(".nbw-code")).to_contain_text("blame.view('transformer.wte')")
    assert notebook.errors == []
