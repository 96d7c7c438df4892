import subprocess
import sys

import pytest

import nbtools as nb
from nbtools.cli import main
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
