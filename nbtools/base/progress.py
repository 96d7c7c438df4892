"""The line that says what is running. It leaves nothing behind, and a log gets none.

Progress of long work. It goes to a status line, unless a listener (a widget, say) takes it over.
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


Listener = Callable[[str], None]

_SECONDS_UNSEEN = 1.0
_SECONDS_PER_TICK = 0.25

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


def report(doing: str) -> None:
    """Say what is happening now. A listener may raise from here to stop the work, so call it between steps."""
    if listener := _listener.get():
        listener(doing)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's reports to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def summed_up(doing: str) -> AbstractContextManager[None]:
    """Report `doing` in place of all that the block reports. The listener can still stop it at any of those."""
    report(doing)
    outer = _listener.get()
    return listening(lambda _: outer(doing) if outer else None)


@contextmanager
def task(title: str) -> Iterator[None]:
    """Long work. The outermost task shows a status line, once it has run for a second."""
    if _listener.get() or (draw := status_line()) is None:
        report(title)
        yield
        return
    latest, done = deque([""], maxlen=1), threading.Event()
    # Drawn by a clock, the line costs a report nothing, and also shows during one long call that cannot report.
    # The context tells a notebook to which cell it belongs.
    clock = threading.Thread(target=copy_context().run, args=(_tick, draw, title, latest, done), daemon=True)
    try:
        clock.start()
        with listening(latest.append):
            yield
    finally:
        done.set()
        if clock.is_alive():
            clock.join()


def _tick(draw: Draw, title: str, latest: deque[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_SECONDS_UNSEEN):
        return
    while not done.is_set():
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        doing = " ".join(latest[0].split())
        draw(f"{title}{': ' * bool(doing)}{doing} [{minutes:02}:{seconds:02}]")
        done.wait(_SECONDS_PER_TICK)
    draw("")
