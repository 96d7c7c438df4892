"""Progress of long work. It goes to a status line, unless a listener (a widget, say) takes it over."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context

from nbtools.base.status import Draw, status_line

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
