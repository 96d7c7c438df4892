"""The programs that load our folders. Each is installed into a folder of its own, and runs in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from filelock import FileLock

OLDEST_RUNTIME = "onnxruntime==1.23.2"
GENAI = "onnxruntime-genai==0.18.0"
OPTIMUM = "optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.0"
TRANSFORMERS_JS = "@huggingface/transformers@4.3.2"

PROGRAMS = Path(__file__).parent / "programs"

_HOME = Path(os.environ.get("NBTOOLS_TEST_CONSUMERS") or Path(__file__).parents[2] / ".consumers")
_SECONDS = 600


def install(packages):
    """Return the folder that holds `packages`. Those from PyPI come without their dependencies, which we have."""
    folder = _HOME / packages.split()[0].strip("@").replace("/", "-").replace("==", "-")
    _HOME.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with TemporaryDirectory(dir=_HOME) as work:
                subprocess.run(_install_command(packages, f"{work}/new"), check=True)
                Path(work, "new").rename(folder)
    return folder


def _install_command(packages, folder):
    if packages != TRANSFORMERS_JS:
        return [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *packages.split()]
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("transformers.js needs Node.js and npm")
    return ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, packages]


def start_python(program, folder, packages=None, *, forbid=("nbtools", "torch", "transformers"), stdin=""):
    """Run `program` in `folder`, with `packages` in front of our own. Importing a module of `forbid` fails there."""
    environment = {**os.environ, "PYTHONPATH": str(install(packages)) if packages else "", "HF_HUB_OFFLINE": "1"}
    guard = f"import sys; sys.modules.update(dict.fromkeys({list(forbid)!r})); exec(sys.argv.pop())"
    return _start([sys.executable, "-c", guard, program], folder, environment, stdin)


def start_node(program, folder, *, stdin=""):
    """Run the JavaScript module `program` in `folder`."""
    with TemporaryDirectory(dir=install(TRANSFORMERS_JS)) as work:
        # Node looks for packages above the file.
        (file := Path(work, "program.mjs")).write_text(program)
        return _start(["node", str(file)], folder, os.environ, stdin)


def _start(command, folder, environment, stdin):
    return subprocess.run(
        command, cwd=folder, env=environment, input=stdin, capture_output=True, text=True, timeout=_SECONDS
    )


def output_of(process):
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def ask(script, jobs, packages, **options):
    """Send `jobs` as JSON to one of `PROGRAMS`, and return the JSON of its last line."""
    program, jobs = (PROGRAMS / script).read_text(), json.dumps(jobs)
    if packages == TRANSFORMERS_JS:
        process = start_node(program, PROGRAMS, stdin=jobs)
    else:
        process = start_python(program, PROGRAMS, packages, stdin=jobs, **options)
    return json.loads(output_of(process).splitlines()[-1])
