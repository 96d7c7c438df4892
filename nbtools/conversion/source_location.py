"""Track which module and source line a running model is at, for progress reports and error messages."""

from __future__ import annotations

import linecache
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nbtools.base import progress
from nbtools.base.errors import Error, summarize_error
from nbtools.graph.exporter_metadata import portable_path

_FRAMEWORK_FOLDERS = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, Path(__file__).parent))
_HELPER_FILES = re.compile(r"[/\\](sympy|contextlib\.py)|^<(?!stdin|ipython|string)")


def format_source_line(frames: Iterable[tuple[str, int]]) -> str:
    """Format the innermost of `frames` (file, line) that is the model's own code, without any local path."""
    own = [
        (file, line)
        for file, line in frames
        if not file.startswith(_FRAMEWORK_FOLDERS) and not _HELPER_FILES.search(file)
    ]
    if not own:
        return ""
    file, line = own[-1]
    return f"{portable_path(file)}:{line}: {linecache.getline(file, line).strip()}"


def list_causes(error: BaseException) -> list[BaseException]:
    """List `error` and the exceptions that it was raised from, with the root cause last."""
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes


def format_location(module: str, source: str) -> str:
    """Format a module path and a source line for a message."""
    return (module or "the top module") + (f" ({source})" if source else "")


@contextmanager
def track_modules(
    model: torch.nn.Module, doing: str, advice: str, on_move: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Report each module that runs as progress, and turn an exception into an `Error` that names its module and line.

    Args:
        model: The model whose modules are tracked.
        doing: The activity, such as `"tracing"`, with which reports and errors start.
        advice: The remedy with which an error ends.
        on_move: Called with the current module's path whenever control is about to leave that module.
    """
    paths = {id(module): path for path, module in model.named_modules()}
    stack, thread = [""], threading.get_ident()

    def move(module: torch.nn.Module, entering: bool) -> None:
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
            where = format_location(stack[-1], format_source_line(frames))
            raise Error(
                f"{doing[0].upper()}{doing[1:]} failed in {where}: {summarize_error(error)} {advice}"
            ) from error
