import threading

import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from tests.models import exported
from tests.widgets.files import write_pictures
from tests.widgets.mouse import until


@pytest.fixture
def open_classifier(tmp_path, monkeypatch):
    """Opens a tiny image classifier, beside the folders `photos` and `others`."""
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "photos", 5)
    write_pictures(tmp_path / "others", 3)
    return lambda: exported("resnet")[1]


@pytest.fixture
def mouse(open_classifier, mouse_on):
    mouse = mouse_on(nb.workbench(open_classifier()))
    mouse.click("tab Quantize")
    mouse.type("calibration", "photos")
    return mouse


def test_a_budget_and_a_folder_give_a_curve_a_step_and_an_evaluation_that_the_code_repeats(mouse, open_classifier):
    session = mouse.control.session
    assert not mouse.can_click("Apply")
    mouse.click("Search")
    assert (mouse.error, session.history) == ("", [])
    assert "<img" in mouse.text
    mouse.click("Apply", "Evaluate")
    assert [step.surgery.name for step in session.history] == ["quantize_static"]
    assert "Evaluation on 10 examples" in mouse.text
    assert "also served to calibrate" in mouse.text
    mouse.type("evaluation_data", "others")
    assert "Evaluation on" not in mouse.text
    mouse.click("Evaluate")
    assert "Evaluation on 6 examples" in mouse.text
    assert "also served to calibrate" not in mouse.text
    variables = {"s": open_classifier()}
    exec(mouse.control.code, variables)
    assert not nb.diff(variables["s"], session)
    assert "accuracy" in variables["evaluation"].metrics
    mouse.click("Undo")
    assert "Evaluation on" not in mouse.text
    assert mouse.can_click("Apply")


def test_the_curve_goes_when_its_fields_or_the_history_change(mouse):
    mouse.type("budget_unit", "Megabytes")
    mouse.type("budget", "0.5")
    mouse.click("Search")
    assert "max_bytes=500000, calibration='photos', preview=True" in mouse.control.code
    for field, other, first in (("budget", "0.4", "0.5"), ("calibration", "others", "photos")):
        mouse.type(field, other)
        assert not mouse.can_click("Apply")
        assert "<img" not in mouse.text
        mouse.type(field, first)
        assert mouse.can_click("Apply")
    mouse.control.session.apply(S.fold_batch_norms())
    assert not mouse.can_click("Apply")
    assert "<img" not in mouse.text


@pytest.mark.parametrize(
    ("fields", "key", "message"),
    [
        ({"budget": "small"}, "Search", "has to be a number"),
        ({"budget_unit": "Megabytes", "budget": "0.00001"}, "Search", "cannot be met"),
        ({"calibration": ""}, "Search", "measured on real inputs"),
        ({"calibration": "nowhere"}, "Search", "no file or folder"),
        ({"calibration": ""}, "Evaluate", "a folder of images"),
    ],
)
def test_a_bad_field_gets_a_message_and_changes_nothing(mouse, fields, key, message):
    for name, text in fields.items():
        mouse.type(name, text)
    mouse.click(key)
    assert message in mouse.error
    assert "s.quantize" not in mouse.control.code
    assert not mouse.control.session.history


def test_the_search_shows_its_progress_and_can_be_cancelled(mouse, monkeypatch):
    report, is_cancelled = progress.report, threading.Event()

    def pause_while_calibrating(message):
        report(message)
        if message.startswith("calibrating on example 2"):
            assert is_cancelled.wait(60)

    monkeypatch.setattr(progress, "report", pause_while_calibrating)
    mouse.press("Search")
    until(lambda: "calibrating on example 2" in mouse.status)
    mouse.press("Cancel")
    is_cancelled.set()
    mouse.wait()
    assert "Cancelled" in mouse.status
    assert not mouse.can_click("Apply")
    assert "s.quantize" not in mouse.control.code


def test_a_surgerys_form_takes_the_path_of_its_data(mouse):
    mouse.click("tab Surgeries", "surgery quantize_static")
    mouse.type("quantize_static.calibration", "photos")
    mouse.click("Preview")
    mouse.type("quantize_static.calibration", "others")
    assert not mouse.can_click("Apply")
    mouse.type("quantize_static.calibration", "photos")
    mouse.click("Apply")
    assert "S.quantize_static(calibration='photos')" in mouse.control.code
    assert len(mouse.control.session.history) == 1
