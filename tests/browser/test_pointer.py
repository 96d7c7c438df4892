"""Pointing at an image in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SETUP = """
import numpy as np
import nbtools as nb

def segment(points, labels, box):
    if 0 in labels:
        raise ValueError("<b>no</b>")
    return np.ones((240, 320), bool)

pointer = nb.widgets.pointer(np.zeros((240, 320, 3), np.uint8), segment)
pointer
"""


def test_clicks_and_boxes_arrive_in_the_images_own_pixels(open_notebook):
    notebook = open_notebook([SETUP])
    output = notebook.run(0)
    canvas = output.locator(".nbtools-pointer")
    blank = canvas.locator("image").get_attribute("href")
    canvas.click(position={"x": 200, "y": 100})
    expect(canvas.locator("image")).not_to_have_attribute("href", blank)
    canvas.drag_to(canvas, source_position={"x": 400, "y": 300}, target_position={"x": 40, "y": 20})
    canvas.click(position={"x": 20, "y": 20}, modifiers=["Alt"])
    expect(output.get_by_role("alert")).to_contain_text("<b>no</b>")
    assert notebook.evaluate("pointer.prompt") == {
        "points": [[100, 50], [10, 10]],
        "labels": [1, 0],
        "box": [20, 10, 200, 150],
    }
    output.get_by_role("button", name="Clear").click()
    expect(canvas.locator("image")).to_have_attribute("href", blank)

    for key in ("Shift+Tab", "ArrowRight", "Enter", "b", "ArrowUp", "ArrowLeft", "b", "Alt+Enter"):
        notebook.page.keyboard.press(key)
    expect(output.get_by_role("alert")).to_contain_text("<b>no</b>")
    by_keyboard = {"points": [[168, 120], [160, 112]], "labels": [1, 0], "box": [160, 112, 168, 120]}
    assert (notebook.evaluate("pointer.prompt"), notebook.cell_count()) == (by_keyboard, 1)
