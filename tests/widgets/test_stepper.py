"""Exports by mouse, and prompts on their result."""

import numpy as np
import pytest
import torch
from PIL import Image

import nbtools as nb
from nbtools.base import progress
from tests import models
from tests.widgets.mouse import Mouse, text_of, until


@pytest.fixture(scope="module")
def exported():
    """A workbench that has exported a tiny model with a patch switched off."""
    bench = nb.workbench()
    mouse = Mouse(bench)
    if mouse.find("data-key", "List them"):
        mouse.click("List them")
    mouse.click("tiny gpt2", "Next", "patch grouped_heads", "Run all")
    mouse.last_stage = mouse.text
    mouse.click("tab Surgeries")
    yield mouse
    bench.close()


def test_the_last_stage_stays_on_its_verification(exported):
    assert "The export is finished" in exported.last_stage
    assert "<table" in exported.last_stage


def test_a_half_exported_model_does_not_pass_for_the_one_before(session, mouse_on):
    nb.tiny("gpt2")  # lists the tiny models
    mouse = mouse_on(nb.workbench(session))
    mouse.click("tab Model", "tiny gpt2", "Next")
    assert text_of(mouse.control.widget._head).startswith("tiny gpt2, not yet exported")
    assert (mouse.can_click("tab Save"), mouse.find("data-key", "Undo")) == (False, None)
    mouse.click("Back", "tab Save")
    assert text_of(mouse.control.widget._head).startswith("toy.onnx")
    mouse.click("tab Model", "Resume")
    assert text_of(mouse.find("data-key", "Next")) == "Next: patch"


def test_the_code_repeats_an_export_and_its_prompts(exported):
    prompt = 'say "it\'s" \\n <b>'
    exported.click("Optimize", "tab Try")
    exported.type("prompts", prompt)
    exported.type("max_new_tokens", "3")
    exported.click("Generate")
    assert exported.control.code.endswith(f"s.generate({prompt!r}, max_new_tokens=3)")

    exec(exported.control.code, scope := {})
    assert scope["s"].record.patches == exported.control.session.record.patches == ()
    assert not nb.diff(scope["s"], exported.control.session)
    assert f">{scope['s'].generate(prompt, max_new_tokens=3).text[0]}<" in exported.text


def test_the_explorer_plots_each_row_and_forgets_a_verdict_on_other_graphs(exported, mouse_on):
    session = exported.control.session
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("prompts", "One\nAnd another")
    mouse.click("Compare with PyTorch", "Row 0")
    first = mouse.text
    assert "Matches PyTorch" in first
    mouse.click("Row 1")
    assert mouse.text != first
    assert "Matches PyTorch" in repr(mouse.control)

    session.apply(nb.surgery.last_token_logits())
    assert "Matches PyTorch" not in mouse.text
    session.undo()


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("prompts", " ", "nothing to generate from"),
        ("num_beams", "two", "whole number"),
        ("num_beams", "0", "num_beams"),
        ("max_new_tokens", "-1", "whole number"),
        ("max_new_tokens", "1000000", "position"),
    ],
)
def test_bad_settings_are_named(exported, mouse_on, name, typed, message):
    mouse = mouse_on(nb.widgets.parity_explorer(exported.control.session))
    mouse.type(name, typed)
    mouse.click("Generate")
    assert message in mouse.error


def test_a_model_that_reads_images_takes_their_paths(mouse_on, tmp_path):
    Image.new("RGB", (40, 30), "red").save(file := tmp_path / "red.png")
    mouse = mouse_on(nb.workbench(models.exported("trocr")[1]))
    mouse.click("tab Try", "Compare with PyTorch")
    assert "Paths of images" in mouse.text
    assert "Matches PyTorch" in mouse.text
    mouse.type("prompts", f"{file} ")
    mouse.click("Generate")
    assert "Generated 1 sequence" in mouse.text


def test_speech_takes_a_random_voice_or_one_from_a_file(mouse_on, tmp_path):
    _, session = models.exported("speecht5")
    np.save(voice := tmp_path / "voice.npy", np.ones(12))
    np.save(short := tmp_path / "short.npy", np.ones(5))
    mouse = mouse_on(nb.widgets.parity_explorer(session))
    mouse.type("prompts", "Hi")
    for file, message in [(tmp_path / "absent.npy", "np.save"), (short, "12"), ("", None), (voice, None)]:
        mouse.type("speaker", str(file))
        mouse.click("Generate")
        assert message in mouse.error if message else (mouse.error, "<audio" in mouse.text) == ("", True)
    assert mouse.control.code.endswith(f"s.generate('Hi', speaker_embeddings=np.load({str(voice)!r}))")
    exec(mouse.control.code, {"s": session})


def test_a_cancelled_trace_leaves_the_model_as_found_and_the_export_can_go_on(mouse_on):
    model = nb.tiny("gpt2")
    kind = type(model.transformer.h[0].mlp)
    original = kind.forward

    def stalling(self, hidden):
        if torch.compiler.is_exporting():
            until(lambda: progress.report("stalling"))
        return original(self, hidden)

    stepper = nb.widgets.stepper(model, patches=[nb.Patch((kind, "forward"), stalling, "To wait.", name="stall")])
    mouse, blocks = mouse_on(stepper), list(model.transformer.h)
    mouse.press("Run all")
    until(lambda: "stalling" in mouse.status)
    assert kind.forward is not original
    mouse.click("Cancel")
    assert (kind.forward, list(model.transformer.h), stepper.session) == (original, blocks, None)
    assert stepper.code.count("export.next()") == 3

    mouse.click("patch stall")
    assert stepper.finish() is stepper.session is stepper.finish()
    assert stepper.session.parity().ok
    assert "7 of 7 stages done" in repr(stepper)
    stepper.stepwise.patches.enable("stall")
    assert stepper.session is None


def test_a_failed_stage_says_why_and_runs_once_its_patch_is_off(mouse_on):
    model = nb.tiny("gpt2")
    faulty = nb.Patch((model.lm_head, "forward"), lambda self, hidden: 1 / 0, "To fail.", name="faulty")
    mouse = mouse_on(nb.widgets.stepper(nb.stepwise(model, patches=[faulty])))
    mouse.click("Run all")
    assert "failed in lm_head" in mouse.error
    assert text_of(mouse.find("data-key", "Next")) == "Try again: patch"
    mouse.control.stepwise.patches.disable("faulty")
    mouse.control.redraw()
    assert mouse.error == ""
    mouse.click("Next")
    assert mouse.control.stepwise.stages["patch"].status == "done"
