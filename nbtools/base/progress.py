"""Report the progress of long work.

Reports go to a status line, unless a listener such as a widget takes them. The line is erased afterwards, and is never
written to a log.
"""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TextIO

from nbtools.base.display import is_in_kernel
from nbtools.base.harmless_warnings import hide_harmless_warnings

DrawStatus = Callable[[str], None]
"""Replaces the status line's text. An empty text erases the line."""


def _open_status_line() -> DrawStatus | None:
    """Open a status line in the notebook or the terminal. Return `None` if there is neither."""
    if is_in_kernel():
        return _NotebookStatusLine().draw
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return _TerminalStatusLine(sys.stderr).draw if is_terminal else None


class _NotebookStatusLine:
    """A status line in a display of its own, which can be erased even after other outputs have followed."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, text: str) -> None:
        from IPython.display import display

        # It starts empty, so that a console which cannot update an output shows nothing.
        self._handle = self._handle or display({}, raw=True, display_id=True)
        self._handle.update({"text/plain": text} if text else {}, raw=True)


class _TerminalStatusLine:
    """A status line that overwrites itself with a carriage return."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._width = stream, 0

    def draw(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        self._stream.write(f"{text:{self._width}}\r")
        self._stream.flush()
        self._width = len(text)
        # The spaces stay in the stream's buffer, and so erase the line just before a warning would be written over it.
        if not getattr(self._stream, "write_through", True):
            self._stream.write(" " * self._width + "\b" * self._width)


Listener = Callable[[str], None]

_SECONDS_BEFORE_SHOWN = 1.0
_SECONDS_PER_TICK = 0.25

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


def report(message: str) -> None:
    """Report the current activity. A listener may raise from here to cancel the work, so call it between steps."""
    if listener := _listener.get():
        listener(message)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's reports to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def combine_progress(message: str) -> AbstractContextManager[None]:
    """Report `message` in place of every report inside the block. The listener can still cancel at each of those."""
    report(message)
    outer = _listener.get()
    return listening(lambda _: outer(message) if outer else None)


@contextmanager
def task(title: str) -> Iterator[None]:
    """Mark a block as long work. The outermost task shows a status line once it has run for a second.

    Long work is what calls into other libraries, so their harmless warnings are hidden inside it.
    """
    with hide_harmless_warnings(), _show_status(title):
        yield


@contextmanager
def _show_status(title: str) -> Iterator[None]:
    if _listener.get() or (draw := _open_status_line()) is None:
        report(title)
        yield
        return
    latest, done = deque([""], maxlen=1), threading.Event()
    # A timer thread draws the line, so that reports stay cheap and the line also shows during one long call.
    # The copied context tells a notebook which cell the line belongs to.
    timer = threading.Thread(
        target=copy_context().run, args=(_redraw_until_done, draw, title, latest, done), daemon=True
    )
    try:
        timer.start()
        with listening(latest.append):
            yield
    finally:
        done.set()
        if timer.is_alive():
            timer.join()


def _redraw_until_done(draw: DrawStatus, title: str, latest: deque[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_SECONDS_BEFORE_SHOWN):
        return
    while not done.is_set():
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        message = " ".join(latest[0].split())
        draw(f"{title}{': ' * bool(message)}{message} [{minutes:02}:{seconds:02}]")
        done.wait(_SECONDS_PER_TICK)
    draw("")
