"""The Try tab in a real JupyterLab: the chat, the tokens of a comparison, and uploads."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.phone_files import recording, sideways_photo

pytestmark = pytest.mark.browser

SETUP = "import nbtools as nb\nfrom tests.models import exported\n"
MODELS = ("gpt2", "resnet", "wav2vec2")


@pytest.fixture(scope="module")
def notebook(open_notebook):
    opened = open_notebook([f"{SETUP}w = nb.widgets.parity_explorer(exported({name!r})[1])\nw" for name in MODELS])
    yield opened
    assert opened.errors == []


def test_a_chat_by_keyboard_and_the_candidates_at_a_token(notebook):
    widget = notebook.run(0).locator(".nbw-root")
    widget.get_by_label("Tokens per answer").fill("4")
    message = widget.get_by_label("Message", exact=True)
    for turn, text in enumerate(("Hello", "<b>Again</b>"), 1):
        message.fill(text)
        message.press("Enter")
        expect(widget.get_by_text("At most 4 tokens")).to_have_count(turn)
        expect(widget.locator('[data-key="Send"]')).to_be_enabled()
        expect(message).to_have_value("")
        expect(message).to_be_focused()
    expect(widget.get_by_role("log")).to_contain_text("<b>Again</b>")

    widget.get_by_role("button", name="Compare the last answer").click()
    widget.locator('[data-key="chat_parity token 1"]').click()
    expect(widget.get_by_text("after 'us'")).to_be_visible()
    notebook.page.keyboard.press("ArrowRight")
    expect(widget.get_by_text("after 'use'")).to_be_visible()
    for side in ("PyTorch", "ONNX"):
        expect(widget.get_by_label(f"Top candidates of {side}").locator("tr")).to_have_count(6)


def test_photos_past_the_message_limit_are_uploaded_shown_and_classified(notebook, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8)).save(tmp_path / "large.bmp")
    (tmp_path / "broken.jpg").write_text("no image")
    files = [tmp_path / "large.bmp", tmp_path / "broken.jpg", sideways_photo(tmp_path / "it's 猫.heic")]
    assert files[0].stat().st_size > 10 * 2**20
    widget = notebook.run(1).locator(".nbw-root")
    widget.get_by_label("Upload images").set_input_files(files)
    expect(widget.locator(".nbw-file img")).to_have_count(2)
    expect(widget.get_by_alt_text("it's 猫.heic")).to_have_js_property("naturalHeight", 64)
    expect(widget.get_by_text("broken.jpg cannot be read")).to_be_visible()
    widget.get_by_role("button", name="Run").click()
    expect(widget.locator(".nbw-result tr", has_text="large.bmp")).to_contain_text("LABEL_")
    sizes = "[each.stat().st_size for each in sorted(scope['uploads'].iterdir())]"
    assert notebook.evaluate(sizes, "exec(w.code, scope := {'s': w.session})") == [
        files[i].stat().st_size for i in (2, 0)
    ]
    assert notebook.evaluate("scope['uploads'].exists()", "w.close()") is False


def test_a_recording_can_be_played(notebook, tmp_path):
    widget = notebook.run(2).locator(".nbw-root")
    widget.get_by_label("Upload audio").set_input_files(recording(tmp_path / "memo.m4a", np.zeros(48_000)))
    expect(widget.locator("audio")).to_have_js_property("readyState", 4)
    assert widget.locator("audio").evaluate("player => player.duration") == pytest.approx(1, abs=0.15)
