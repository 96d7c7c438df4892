"""The Quantize tab in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.widgets.files import write_pictures

pytestmark = pytest.mark.browser

CELL = """
import nbtools as nb
from tests.models import exported

bench = nb.workbench(exported("resnet")[1])
bench
"""


def test_a_budget_and_a_folder_lead_to_the_curve_the_step_and_the_evaluation(open_notebook, tmp_path):
    write_pictures(tmp_path / "photos", 5)
    notebook = open_notebook([CELL])
    bench = notebook.run(0)
    bench.locator('[data-key="tab Quantize"]').click()
    bench.locator('[name="budget_unit"]').select_option("Megabytes")
    bench.locator('[name="budget"]').fill("0.5")
    bench.locator('[name="calibration"]').fill(str(tmp_path / "photos"))
    bench.locator('[name="calibration"]').press("Enter")
    expect(bench.locator(".nbw-result img").first).to_be_visible()
    bench.locator('[data-key="Apply"][aria-disabled="false"]').click()
    expect(bench.locator('[data-key="history 1"]')).to_have_text("1. quantize_static")
    bench.locator('[data-key="Evaluate"][aria-disabled="false"]').click()
    expect(bench.get_by_text("Evaluation on 10 examples")).to_be_visible()
    expect(bench.locator(".nbw-code")).to_contain_text("s.quantize(max_bytes=500000")
    bench.locator('[name="budget"]').fill("0.4")
    bench.locator('[name="budget"]').press("Tab")
    expect(bench.locator(".nbw-result img")).to_have_count(0)
    assert notebook.errors == []
