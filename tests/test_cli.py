import copy
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli import main
from nbtools.session import exporting
from tests.bundle.folders import contents
from tests.models import altered, exported, op_types
from tests.surgery.in_graph.search_op.searches import favourites
from tests.widgets.files import silu_file


@pytest.fixture(autouse=True)
def _two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = nb.load(silu_file(tmp_path / "a.onnx"))
    session.optimize()
    session.save("fused")


@pytest.mark.quick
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
    ("command", "message"),
    [
        ("diff a.onnx absent.onnx", "absent.onnx"),
        ("diff a.onnx fused/recipe.json", "recipe.json"),
        ("diff a.onnx .", "nbtools.json"),
        ("diff a.onnx fused -o fused", "Cannot write fused: it is a folder"),
        ("diff a.onnx fused -o a.onnx", "ends in .html"),
        ("diff a.onnx fused -o fused/recipe.json", "ends in .html"),
        ("diff a.onnx fused -o a.onnx/x.html", "Cannot write a.onnx/x.html"),
        ("view absent.onnx", "absent.onnx"),
        ("view fused/recipe.json", "recipe.json"),
        ("view .", "nbtools.json"),
        ("workbench absent.onnx", "absent.onnx"),
        ("workbench fused/recipe.json", "recipe.json"),
        ("check absent", "absent"),
        ("check a.onnx", "Name the saved folder"),
        ("check fused", "--reference"),
        ("check fused --reference absent.onnx", "absent.onnx"),
        ("export ./absent -o out", "absent"),
        ("export a.onnx -o out", "a.onnx"),
        ("export fused -o out", "fused"),
        ("export ./absent -o a.onnx/out", "a.onnx is not a folder"),
        ("export ./absent -o out --recipe absent.json", "absent.json"),
        ("export ./absent -o out --recipe a.onnx", "a.onnx"),
        ("convert-generation -m ./absent --output out/a.onnx", "absent"),
        ("convert-generation -m ./absent --output out/", "is a folder"),
        ("convert-generation -m ./absent --output a.onnx/b.onnx", "a.onnx is not a folder"),
        ("convert-generation -m ./absent --output out/a.onnx --num_beams 0", "num_beams"),
    ],
)
@pytest.mark.quick
def test_an_error_is_one_message_and_a_failing_status(capsys, command, message):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("nbtools: ")
    assert message in line
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("exprot x", "invalid choice"),
        ("export gpt2", "required: -o"),
        ("check fused --max-kl -1", "0 or more"),
        ("check fused --max-kl nan", "0 or more"),
        ("export gpt2 -o out --max-kl 0,02", "0 or more"),
        ("diff a.onnx fused --port 1", "unrecognized arguments: --port"),
        ("view", "required: FILE"),
        ("view a.onnx --port 65536", "from 0 to 65535"),
        ("workbench --ip 0.0.0.0", "unrecognized arguments: --ip"),
        ("lab my notebooks", "unrecognized arguments: notebooks"),
    ],
)
@pytest.mark.quick
def test_a_wrong_flag_gives_the_usage(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    said = capsys.readouterr().err
    assert said.startswith("usage: nbtools")
    assert message in said


@pytest.mark.quick
def test_a_port_that_is_taken_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["view", "a.onnx", "--port", str(port)]) == 1
    assert f"Cannot listen on port {port}" in capsys.readouterr().err


def test_the_version_needs_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "nbtools", "--version"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert done.stdout == f"nbtools {metadata.version('onnx-nbtools')}\n"
    assert "numpy" not in done.stderr


def test_ctrl_c_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(exporting, "export", Mock(side_effect=KeyboardInterrupt))
    assert main(["export", "gpt2", "-o", "out"]) == 130
    assert capsys.readouterr().err == "nbtools: Interrupted.\n"


def test_a_reader_that_has_left_is_no_traceback():
    command = [sys.executable, "-m", "nbtools", "diff", "a.onnx", "fused"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_check_tells_a_stated_difference_of_the_operators_from_a_fault(capsys):
    model, session = exported("gpt2")
    session.apply(S.generation_op(num_beams=4, eos_token_id=favourites("gpt2")[0], length_penalty=2.0))
    session.save("out")
    model.save_pretrained("same")
    assert main(["check", "out", "--reference", "same"]) == 0
    assert "That is a known difference" in capsys.readouterr().out
    for name, value in {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1}.items():
        other = copy.deepcopy(model)
        setattr(other.generation_config, name, value)
        other.save_pretrained(name)
        assert main(["check", "out", "--reference", name]) == 1
        assert "No known difference" in capsys.readouterr().out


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
    failing = ["export", "gpt2", "--recipe", "lossy", "--max-kl", "1e-9", "-o"]
    assert main([*failing, "out"]) == 1
    assert "Damaged" in capsys.readouterr().out
    assert "Damaged" in repr(nb.load("out"))

    assert main(["export", "gpt2", "-o", "out"]) == 0
    assert "Damaged" not in repr(nb.load("out"))
    good = contents(Path("out"))
    assert main([*failing, "out", "--overwrite"]) == 1
    assert contents(Path("out")) == good

    assert main(["export", "gpt2", "-o", "fused"]) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert main(["export", "gpt2", "-o", "fused", "--overwrite"]) == 0
    assert not nb.diff("fused", "out")


def test_diff_replaces_only_its_page_on_the_same_models(capsys):
    command = ["diff", "a.onnx", "fused", "-o", "x.html"]
    assert main(command) == main(command) == 0
    Path("x.html").write_text("mine")
    assert (main(command), Path("x.html").read_text()) == (1, "mine")
    assert "x.html" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0


def test_export_reads_the_recipe_before_the_model(tmp_path, capsys):
    (tmp_path / "recipe.json").write_text('{"format": 1, "steps": [{"surgery": "fuse_norm"}]}')
    assert main(["export", "./absent", "-o", "out", "--recipe", "recipe.json"]) == 1
    assert "Did you mean 'fuse_norms'" in capsys.readouterr().err
