"""Which module and source line a running model is at."""

from __future__ import annotations

import linecache
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nbtools.base import progress
from nbtools.base.errors import Error, summarize_error
from nbtools.graph.exporter_metadata import portable_path

_MACHINERY = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, Path(__file__).parent))
_GLUE = re.compile(r"[/\\](sympy|contextlib\.py)|^<(?!stdin|ipython|string)")


def source_line(frames: Iterable[tuple[str, int]]) -> str:
    """The innermost of `frames` (file, line) that is the model's own code, with no path of this machine."""
    own = [(file, line) for file, line in frames if not file.startswith(_MACHINERY) and not _GLUE.search(file)]
    if not own:
        return ""
    file, line = own[-1]
    return f"{portable_path(file)}:{line}: {linecache.getline(file, line).strip()}"


def causes_of(error: BaseException) -> list[BaseException]:
    """`error` and those that it was raised from, the first of them last."""
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes


def place(module: str, source: str) -> str:
    return (module or "the top module") + (f" ({source})" if source else "")


@contextmanager
def following(model: Any, doing: str, advice: str, on_move: Callable[[str], None] | None = None) -> Iterator[None]:
    """Report each module that runs, and name the one in which an exception arises.

    `on_move` gets the current module whenever control is about to leave it.
    """
    paths = {id(module): path for path, module in model.named_modules()}
    stack, thread = [""], threading.get_ident()

    def move(module: Any, entering: bool) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            if on_move:
                on_move(stack[-1])
            if entering:
                stack.append(paths[id(module)])
                progress.report(f"{doing} {stack[-1]}")
            else:
                stack.pop()

    # These hooks are global, so that the user's modules stay untouched.
    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(lambda module, _: move(module, True)),
        hooks.register_module_forward_hook(lambda module, *_: move(module, False)),
    ):
        try:
            yield
        except Error:
            raise
        except Exception as error:
            frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
            where = place(stack[-1], source_line(frames))
            raise Error(
                f"{doing[0].upper()}{doing[1:]} failed in {where}: {summarize_error(error)} {advice}"
            ) from error
