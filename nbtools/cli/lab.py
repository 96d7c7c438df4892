"""`nbtools lab`: start JupyterLab on the user's own copies of the guided notebooks."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from jupyterlab.labapp import LabApp

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.cli.notebooks import FIRST, copy_notebooks
from nbtools.cli.outputs import validate_output_folder


def run(folder: str, jupyter_flags: list[str]) -> bool:
    """Copy the notebooks into `folder`, and run JupyterLab there until it is stopped."""
    _refuse_late_folder(jupyter_flags)
    target = validate_output_folder(folder)
    copied, outdated = copy_notebooks(target)
    if copied:
        print(f"Copied {format_count(len(copied), 'notebook')} to {target}.")
    if outdated:
        print(f"Kept your own {', '.join(outdated)}. To get this version's, rename yours and run this again.")
    sys.stdout.flush()
    _prefer_this_environment()
    LabApp.launch_instance([str(target.resolve()), *_build_default_flags(jupyter_flags), *jupyter_flags])
    return True


def _refuse_late_folder(flags: Sequence[str]) -> None:
    """Refuse a folder that is named after the flags, which Jupyter would silently ignore."""
    for before, word in pairwise(flags):
        takes_no_value = "=" in before or before.lstrip("-") in LabApp.flags or not before.startswith("-")
        if takes_no_value and not word.startswith("-"):
            raise Error(f"{word} is the value of no flag. If it is the folder, name it first: nbtools lab {word} ...")


def _build_default_flags(flags: Sequence[str]) -> list[str]:
    """Build the flags that open the first notebook, and that allow root, often the only user of a container."""
    # Jupyter refuses a setting that is given twice.
    start = [] if any("default_url" in flag for flag in flags) else [f"--LabApp.default_url=/lab/tree/{FIRST}"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return [*start, *(["--allow-root"] if is_root else [])]


def _prefer_this_environment() -> None:
    """Put this Python environment's kernel, widgets and commands ahead of any other that is registered or active."""
    own_paths = {"JUPYTER_PATH": str(Path(sys.prefix, "share", "jupyter")), "PATH": sysconfig.get_path("scripts")}
    for name, first in own_paths.items():
        os.environ[name] = os.pathsep.join(filter(None, [first, os.environ.get(name)]))
