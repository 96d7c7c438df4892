"""The workbench's Save tab."""

import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.bundle.folders import contents
from tests.graph.specimens import parsed
from tests.models import exported
from tests.widgets.files import define_scale, silu_file
from tests.widgets.mouse import Mouse

pytestmark = pytest.mark.quick


@pytest.fixture
def save_tab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    controls = []

    def open_on(session):
        controls.append(nb.workbench(session))
        (mouse := Mouse(controls[-1])).click("tab Save")
        return mouse

    yield open_on
    for control in controls:
        control.close()


def test_each_model_has_a_name_of_its_own_and_another_is_overwritten_only_on_request(save_tab, tmp_path):
    mice = []
    for operator in ("Relu", "Neg", "Neg"):
        onnx.save(parsed(f"{{ y = {operator}(x) }}"), "model.onnx")
        mice.append(mouse := save_tab(nb.load("model.onnx")))
        mouse.click("Save")
        assert (mouse.error, mouse.find("data-key", "Overwrite")) == ("", None)
    assert len(list((tmp_path / "out").iterdir())) == 2

    taken, before = mice[0].find("name", "folder")["attributes"]["value"], contents(tmp_path)
    mouse.type("folder", taken)
    mouse.click("Save")
    assert ("another model" in mouse.error, "click Overwrite" in mouse.error) == (True, True)
    assert contents(tmp_path) == before
    mouse.type("folder", "elsewhere")
    mouse.click("Overwrite")
    assert not nb.diff(taken, "model.onnx")
    assert mouse.control.code.endswith(f"s.save({taken!r}, overwrite=True)")
    assert mouse.find("data-key", "Overwrite") is None


def test_it_tells_of_a_failed_parity(save_tab, tmp_path):
    session = nb.load(silu_file(tmp_path / "toy.onnx"))
    session.apply(define_scale()(2))
    assert not session.parity()
    (mouse := save_tab(session)).click("Save")
    assert "Parity failed on this model (broken)" in mouse.status


def test_it_shows_which_targets_fit_and_saves_for_the_chosen_one(save_tab, tmp_path):
    _, session = exported("llama")
    session.optimize()
    mouse = save_tab(session)
    mouse.type("folder", "out")
    mouse.type("target", "genai")
    mouse.click("Save")
    assert "share a buffer" in mouse.text
    assert mouse.control.code.endswith("s.save('out', target='genai')")
    assert (tmp_path / "out/genai_config.json").exists()
    assert "Undo static_cache" not in mouse.text
    session.apply(S.static_cache())
    assert "share a buffer" not in mouse.text
    assert mouse.text.count("Its shapes are fixed. Undo static_cache.") == 3
    assert "ONNX Runtime 1.24 or later" in mouse.text
