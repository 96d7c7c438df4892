"""`nbtools lab`: JupyterLab on the user's own copies of the guided notebooks."""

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
from nbtools.cli.outputs import output_folder


def run(folder: str, jupyter_flags: list[str]) -> bool:
    _refuse_late_folder(jupyter_flags)
    target = output_folder(folder)
    copied, behind = copy_notebooks(target)
    if copied:
        print(f"Copied {format_count(len(copied), 'notebook')} to {target}.")
    if behind:
        print(f"Kept your own {', '.join(behind)}. To get this version's, rename yours and run this again.")
    sys.stdout.flush()
    _prefer_this_environment()
    LabApp.launch_instance([str(target.resolve()), *_defaults(jupyter_flags), *jupyter_flags])
    return True


def _refuse_late_folder(flags: Sequence[str]) -> None:
    """Jupyter would pass over it in silence."""
    for before, word in pairwise(flags):
        is_complete = "=" in before or before.lstrip("-") in LabApp.flags or not before.startswith("-")
        if is_complete and not word.startswith("-"):
            raise Error(f"{word} is the value of no flag. If it is the folder, name it first: nbtools lab {word} ...")


def _defaults(flags: Sequence[str]) -> list[str]:
    """Jupyter refuses a setting that is given twice, and it refuses root, which in a container is the only user."""
    start = [] if any("default_url" in flag for flag in flags) else [f"--LabApp.default_url=/lab/tree/{FIRST}"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return [*start, *(["--allow-root"] if is_root else [])]


def _prefer_this_environment() -> None:
    """Its kernel, widgets and commands come before those of any other that the user has registered or activated."""
    firsts = {"JUPYTER_PATH": str(Path(sys.prefix, "share", "jupyter")), "PATH": sysconfig.get_path("scripts")}
    for name, first in firsts.items():
        os.environ[name] = os.pathsep.join(filter(None, [first, os.environ.get(name)]))
