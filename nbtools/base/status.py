"""The line that says what is running. It leaves nothing behind, and a log gets none."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from typing import Any, TextIO

Draw = Callable[[str], None]
"""Shows a text in place of the last one. An empty one takes the line away."""


def status_line() -> Draw | None:
    """`None` where nobody is watching."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        return _InNotebook().draw
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return _InTerminal(sys.stderr).draw if is_terminal else None


class _InNotebook:
    """An output of its own can still be taken away once other outputs have come after it."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, text: str) -> None:
        from IPython.display import display

        # It starts empty, so that a console which cannot update an output shows nothing.
        self._handle = self._handle or display({}, raw=True, display_id=True)
        self._handle.update({"text/plain": text} if text else {}, raw=True)


class _InTerminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._width = stream, 0

    def draw(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        self._stream.write(f"{text:{self._width}}\r")
        self._stream.flush()
        self._width = len(text)
        # These wait in the stream's buffer, and so wipe the line just before a warning is written over it.
        if not getattr(self._stream, "write_through", True):
            self._stream.write(" " * self._width + "\b" * self._width)
