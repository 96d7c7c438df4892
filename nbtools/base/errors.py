"""The base class of nbtools' errors, and helpers that give each message a cause and a remedy."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nbtools.base.display import is_in_kernel, present


class Error(Exception):
    """Base class of every error that nbtools raises on purpose. The message names the cause and what to try next."""

    @property
    def _render_traceback_(self) -> Callable[[], list[str]]:
        """IPython's hook for showing an exception. It is absent in a terminal and for `%tb`, which show everything."""
        if not is_in_kernel() or sys.exception() is not self:
            raise AttributeError("_render_traceback_")
        return lambda: present("traceback", self)


def unknown_name_error(kind: str, name: object, known: Iterable[str]) -> Error:
    """Build the error for a name that is not among `known`. It suggests the nearest ones."""
    choices = sorted(known)
    if near := difflib.get_close_matches(str(name), choices, n=3):
        advice = f"Did you mean {' or '.join(map(repr, near))}?"
    elif choices:
        shown = (each if each.isprintable() else repr(each) for each in choices[:20])
        advice = f"Choose from: {', '.join(shown)}{', ...' if len(choices) > 20 else '.'}"
    else:
        advice = "There are none to choose from."
    return Error(f"Unknown {kind} {name!r}. {advice}")


def describe_missing_path(path: str | os.PathLike[str]) -> str:
    """Say that a path does not exist and, for a relative one, where it starts from."""
    is_relative = not os.fspath(path).startswith("~") and not Path(path).is_absolute()
    start = f"; the current folder is {Path.cwd()}" if is_relative else ""
    return f"{os.fspath(path):.300} does not exist. Check the path{start}."


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's exception as a sentence."""
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str):
        return f"No such file. {describe_missing_path(error.filename)}"
    # An import error's later lines hold the command that installs the package.
    lines = [" ".join(str(error).split())] if isinstance(error, ImportError) else str(error).splitlines()
    line = next((line for line in lines if line.strip()), type(error).__name__)
    return line.strip()[:500].rstrip(".") + "."


@contextmanager
def explain_errors(what_failed: str, advice: str) -> Iterator[None]:
    """Turn another library's exception into an `Error` that says what failed, why, and what to try."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"{what_failed}: {summarize_error(error)} {advice}") from error
