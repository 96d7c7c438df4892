"""The wheel, in an environment of its own that has only what the wheel declares."""

import os
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution, distributions
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.hub


def run(*command, cwd):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def list_requirements(package, extras):
    requirements = map(Requirement, package.requires or ())
    environments = [{"extra": extra} for extra in ("", *extras)]
    return [each for each in requirements if not each.marker or any(map(each.marker.evaluate, environments))]


def link_dependencies(packages):
    """Link all that the one package in the folder `packages` needs, as pip has installed it for these tests.

    That spares a minute of unpacking and compiling the same versions again.
    """
    (installed,) = distributions(path=[str(packages)])
    wanted, seen = list_requirements(installed, ()), set()
    while wanted:
        requirement = wanted.pop()
        package = distribution(requirement.name)
        if (key := (package.name, frozenset(requirement.extras))) not in seen:
            seen.add(key)
            wanted += list_requirements(package, requirement.extras)
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (packages / name).is_symlink():
                    (packages / name).symlink_to(package.locate_file(name))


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
        pip = sys.executable, "-m", "pip", "--python", python
        run(*pip, "install", "--no-deps", wheel, cwd=tmp_path)
        (packages,) = Path(environment).glob("lib/python*/site-packages")
        link_dependencies(packages)
        assert "No broken requirements" in run(*pip, "check", cwd=tmp_path)
        assert not {"pytest", "peft", "sentence_transformers"} & {path.name for path in packages.iterdir()}
        assert run(nbtools, "--version", cwd=tmp_path).split() == ["nbtools", wheel.name.split("-")[1]]
        assert "Matches PyTorch" in run(python, "-I", ROOT / "tests" / "first_use.py", cwd=tmp_path)
    assert len(list(tmp_path.glob("notebooks/*.ipynb"))) == len(list(ROOT.glob("notebooks/*.ipynb")))
    assert '<div class="nbtools-offline">' in (tmp_path / "report.html").read_text()
