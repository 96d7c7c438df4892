import subprocess
import sys

import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli import main
from nbtools.session import exporting
from tests.models import altered, exported, op_types
from tests.widgets.files import silu_file


@pytest.fixture(autouse=True)
def _two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = nb.load(silu_file(tmp_path / "a.onnx"))
    session.optimize()
    session.save("fused")


def test_diff_prints_the_story_of_files_and_folders(capsys):
    assert main(["diff", "a.onnx", "fused"]) == 0
    assert "Sigmoid, Mul -> QuickGelu" in capsys.readouterr().out
    assert main(["diff", "fused", "fused/model.onnx"]) == 0
    assert "No differences" in capsys.readouterr().out


def test_the_module_writes_a_page_with_panes_and_imports_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "nbtools", "diff", "a.onnx", "fused", "-o", "out/x.html"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "onnx_ir" in imported
    assert "torch" not in imported
    page = (tmp_path / "out" / "x.html").read_text()
    assert "<title>From a.onnx to fused</title>" in page
    assert '<div class="nbtools-offline">' in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.onnx", "absent.onnx"], "absent.onnx"),
        (["a.onnx", "fused", "-o", "fused"], "Cannot write fused"),
        (["a.onnx", "fused", "-o", "a.onnx"], "ends in .html"),
    ],
)
def test_an_error_is_one_message_and_a_failing_status(capsys, arguments, message):
    assert main(["diff", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("nbtools: ")
    assert message in line


def test_no_command_gives_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: nbtools" in capsys.readouterr().err


def test_export_replays_a_recipe_on_another_checkpoint_and_check_judges_the_folder(capsys):
    model, session = exported("gpt2")
    session.apply(S.fuse_activations())
    session.apply(S.generation_loop(num_beams=2))
    session.recipe.save("recipe.json")
    model.save_pretrained("first")
    altered(model, "transformer.h.1.mlp.c_fc.weight", lambda weight: -weight).save_pretrained("second")

    assert main(["export", "second", "-o", "out", "--recipe", "recipe.json"]) == 0
    assert "Matches PyTorch" in capsys.readouterr().out
    assert {"FastGelu", "Loop"} <= set(op_types(nb.load("out")))
    assert main(["check", "out", "--reference", "second"]) == 0
    assert main(["check", "out", "--reference", "first"]) == 1
    assert "broken" in capsys.readouterr().out
    assert main(["check", "out"]) == 1
    assert "--reference" in capsys.readouterr().err


def test_export_fails_when_the_recipe_costs_more_than_the_budget(monkeypatch, capsys):
    monkeypatch.setattr(exporting, "export", lambda name, **_: exported(name)[1])
    _, session = exported("gpt2")
    session.apply(S.quantize_dynamic())
    session.save("lossy")
    assert main(["export", "gpt2", "-o", "out", "--recipe", "lossy", "--max-kl", "1e-9"]) == 1
    assert "Damaged" in capsys.readouterr().out


def test_export_reads_the_recipe_before_the_model(tmp_path, capsys):
    (tmp_path / "recipe.json").write_text('{"format": 1, "steps": [{"surgery": "fuse_norm"}]}')
    assert main(["export", "./absent", "-o", "out", "--recipe", "recipe.json"]) == 1
    assert "Did you mean 'fuse_norms'" in capsys.readouterr().err
