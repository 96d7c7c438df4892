import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import nbtools as nb

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf", "pydantic_core": "pydantic"}
# Netron's files are read, and transformers needs the other.
NEVER_IMPORTED = {"netron", "sentencepiece"}


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def packages_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.quick
def test_what_is_imported_is_what_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
    declared = {re.match(r"([a-z-]+)>=", each)[1] for each in (*project["dependencies"], *extras)}
    names = {name for file in ROOT.glob("nbtools/**/*.py") for name in packages_in(file)}
    foreign = names - {"nbtools", *sys.stdlib_module_names}
    imported = {DISTRIBUTIONS.get(name, name).lower().replace("_", "-") for name in foreign}
    assert imported == declared - NEVER_IMPORTED


@pytest.mark.quick
def test_importing_loads_nothing_heavy():
    assert not imported_by("import nbtools") & {"torch", "transformers", "numpy", "onnx", "onnxruntime", "matplotlib"}


def test_onnx_runtime_keeps_no_telemetry_in_the_home_folder(tmp_path, monkeypatch):
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    imported_by("import nbtools as nb; nb.load('tests/bundle/format_1').run(input_ids=[[3, 4]])")
    assert not list(tmp_path.rglob("Microsoft"))


def test_editing_and_running_a_saved_model_needs_no_torch():
    code = (
        "import nbtools as nb; from nbtools import surgery as S\n"
        "s = nb.load('tests/bundle/format_1'); str(s.apply(S.last_token_logits())); s.run(input_ids=[[3, 4]])\n"
        "str(nb.diff('tests/bundle/format_1', s)); str(nb.view(s))"
    )
    assert not imported_by(code) & {"torch", "transformers"}


def test_no_public_name_is_shadowed_by_a_package():
    nb.stepwise("any/name")
    assert all(callable(getattr(nb, name)) for name in set(nb.__all__) - {"surgery", "widgets"})
