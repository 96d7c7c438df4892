"""The peers' own environments, installed when they are first needed."""

import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.common import WORK

_ENVIRONMENTS = {
    **dict.fromkeys(("optimum", "ctranslate2", "one_pass.optimum", "one_pass.openvino"), "peers"),
    "genai": "peers-genai",
}


def python_for(tool: str) -> Path:
    if tool not in _ENVIRONMENTS:
        return Path(sys.executable)
    folder, wanted = WORK / _ENVIRONMENTS[tool], Path(__file__).with_name(f"{_ENVIRONMENTS[tool]}.txt")
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
        print(f"Installing {wanted.name} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", wanted], check=True)
        installed.write_bytes(wanted.read_bytes())
    return python
