"""A calibrated step: its data is stored nowhere, and reaches a replay, a repair and the command line."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli import main
from nbtools.session import exporting
from nbtools.widgets.workbench.recorder import surgery_argument
from tests.models import exported
from tests.surgery.quantization.test_safe_defaults import open_file

SECRET = "xyzzy4711"
TEXTS = [f"Patient {number} has the code {SECRET}, and {'no ' * (number % 3)}fever." for number in range(12)]
SURGERIES = {
    "quantize_weights": lambda data: S.quantize_weights(bits=4, calibration=data),
    "quantize_static": lambda data: S.quantize_static(calibration=data),
    "quantize_dynamic": lambda data: S.quantize_dynamic(calibration=data),
    "to_float16": lambda data: S.to_float16(calibration=data),
}


@pytest.fixture(autouse=True)
def _data_file(tmp_path, monkeypatch):
    """The file's name is a secret too."""
    monkeypatch.chdir(tmp_path)
    Path(f"{SECRET}.txt").write_text("\n".join(TEXTS))


def assert_no_secret(folder):
    files = [each for each in Path(folder).rglob("*") if each.is_file()]
    assert files
    for file in files:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert SECRET.encode() not in content, file


def measure_distance(session, surgery, x):
    sides = session, nb.Session(session.preview(surgery).after)
    expected, actual = (each.run(x=x)["y"].ravel().astype(float) for each in sides)
    return 1 - expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual)


@pytest.mark.parametrize("name", SURGERIES)
def test_the_data_is_in_nothing_that_is_saved_or_shown(name):
    _, s = exported("gpt2")
    step = s.apply(SURGERIES[name](iter(TEXTS)))
    s.save("out/model")
    s.recipe.save("out/recipe.json")
    if name == "quantize_weights":
        s.report("out/report.html")
    assert_no_secret("out")
    shown = s, s.history, s.recipe, step, step.notes, step.surgery, vars(step.surgery), surgery_argument(step.surgery)
    assert SECRET not in "".join(f"{each!r}{getattr(each, '_repr_mimebundle_', str)()}" for each in shown)
    assert json.loads(Path("out/recipe.json").read_text())["steps"][0]["needs_calibration"] is True
    assert "calibration=..." in Path("out/model/README.md").read_text()
    assert nb.load("out/model").generate("Hi", max_new_tokens=2).text == s.generate("Hi", max_new_tokens=2).text


@pytest.mark.quick
def test_a_replay_needs_the_data_again_and_gives_the_same_model():
    (_, s), (_, other) = exported("gpt2"), exported("gpt2")
    s.apply(S.fuse_activations())
    s.apply(S.quantize_weights(bits=4, calibration=TEXTS))
    with pytest.raises(nb.Error, match=r"quantize_weights needs calibration data.*calibration="):
        other.replay(s.save("out"))
    assert not other.history
    other.replay("out", calibration=f"{SECRET}.txt")
    assert not nb.diff(s, other)
    with pytest.raises(nb.Error, match="No step of this recipe takes"):
        other.replay(exported("gpt2")[1].recipe, calibration=TEXTS)


def test_a_recipe_cannot_name_a_file_to_read():
    step = {"surgery": "quantize_weights", "parameters": {"calibration": f"{SECRET}.txt"}}
    Path("recipe.json").write_text(json.dumps({"format": 2, "steps": [step]}))
    with pytest.raises(nb.Error, match="A recipe holds no data"):
        exported("gpt2")[1].replay("recipe.json")


@pytest.mark.parametrize("name", ["quantize_weights", "quantize_static"])
def test_a_repair_of_a_file_from_another_tool_has_the_error_that_it_states(name, tmp_path):
    s = open_file(tmp_path, gain=30.0)
    data, held_out = np.random.default_rng(0).normal(size=(2, 8, 32, 64))
    blame = s.preview(SURGERIES[name]({"x": x} for x in data)).blame([{"x": x} for x in data])
    assert {share.module for share in blame.ranking} >= {"calm", "spiked"}
    assert blame.kl == pytest.approx(np.mean([measure_distance(s, blame.surgery, x) for x in data[:6]]), rel=0.02)
    repair = blame.repair(max_kl=0.75 * blame.kl, held_out={"x": held_out[0]})
    assert measure_distance(s, repair, held_out[0]) == pytest.approx(repair.kl, rel=0.01)
    assert repair.recipe_step.needs_calibration


def test_a_repair_of_a_decoder_carries_the_data_along():
    (_, s), (_, other) = exported("gpt2"), exported("gpt2")
    blame = s.preview(S.quantize_weights(bits=4, calibration=iter(TEXTS))).blame(TEXTS[:2])
    repair = blame.repair(max_kl=blame.kl / 3, held_out=TEXTS[2:4])
    assert s.apply(repair).matched and 0 < repair.kl <= blame.kl / 3
    assert SECRET not in f"{blame}{repair}"
    other.replay(s.recipe, calibration=TEXTS)
    assert not nb.diff(s, other)


def test_export_takes_the_data_for_its_recipe(monkeypatch, capsys):
    _, s = exported("gpt2")
    s.apply(S.quantize_weights(calibration=TEXTS))
    s.recipe.save("recipe.json")
    command = ["export", "./absent", "-o", "out", "--recipe", "recipe.json"]
    assert main(command) == 1
    assert "--calibration PATH" in capsys.readouterr().err
    monkeypatch.setattr(exporting, "export", lambda *_, **__: exported("gpt2")[1])
    assert main([*command, "--calibration", f"{SECRET}.txt"]) == 0
    assert not nb.diff(s, "out")
    assert_no_secret("out")


def test_the_command_quantizes_to_a_budget_or_saves_nothing(capsys):
    _, s = exported("gpt2")
    s.save("float")
    command = ["quantize", "float", "--calibration", f"{SECRET}.txt", "-o"]
    limit = s.sizes().total_bytes // 3000
    assert main([*command, "out", "--max-bytes", f"{limit} kB"]) == 0
    assert nb.load("out").sizes().total_bytes <= 1000 * limit
    assert_no_secret("out")
    assert SECRET not in capsys.readouterr().out
    assert main([*command, "none", "--max-bytes", "1e3"]) == 1
    assert "cannot be met" in capsys.readouterr().err and not Path("none").exists()


@pytest.mark.parametrize(("content", "message"), [(None, "There is no file"), ("", "is empty"), ("Hi", "too little")])
def test_the_command_refuses_bad_data(content, message, capsys):
    if content is not None:
        Path("data.txt").write_text(content)
    assert main(["quantize", str(exported("gpt2")[1].save("float")), "-o", "out", "--calibration", "data.txt"]) == 1
    assert message in capsys.readouterr().err
