"""The wheel, in an environment of its own that has only what the wheel declares."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.hub


def run(*command, cwd):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (file,) = folder.glob("*.whl")
    return file


def test_it_holds_the_package_and_the_notebooks_and_nothing_else(wheel):
    files = [path for path in ROOT.glob("nbtools/**/*") if path.is_file() and "__pycache__" not in path.parts]
    expected = {path.relative_to(ROOT).as_posix() for path in files}
    expected |= {f"nbtools/notebooks/{path.name}" for path in ROOT.glob("notebooks/*.ipynb")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_it_works_with_the_declared_dependencies_alone(wheel, tmp_path):
    with TemporaryDirectory() as environment:
        python, nbtools = (Path(environment, "bin", name) for name in ("python", "nbtools"))
        venv.create(environment, symlinks=True)
        install = ("install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)
        run(sys.executable, "-m", "pip", "--python", python, *install, cwd=tmp_path)
        assert run(nbtools, "--version", cwd=tmp_path).split() == ["nbtools", wheel.name.split("-")[1]]
        assert "Matches PyTorch" in run(python, "-I", ROOT / "tests" / "first_use.py", cwd=tmp_path)
    assert len(list(tmp_path.glob("notebooks/*.ipynb"))) == len(list(ROOT.glob("notebooks/*.ipynb")))
    assert '<div class="nbtools-offline">' in (tmp_path / "report.html").read_text()
