"""Progress of long work. It goes to a tqdm bar, unless a listener (a widget, say) takes it over."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str], None]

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


@contextmanager
def task(title: str) -> Iterator[None]:
    """Long work. The outermost task shows a status line, once it has run for a second."""
    if _listener.get():
        report(title)
        yield
        return
    from tqdm import tqdm

    # A notebook paints stderr red, as if something had gone wrong.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    with (
        tqdm(desc=title, bar_format="{desc} [{elapsed}]", file=stream, delay=1, leave=False, miniters=0) as line,
        _ticking(line.update),
        listening(lambda doing: line.set_description_str(f"{title}: {doing}", refresh=False)),
    ):
        yield


@contextmanager
def _ticking(tick: Callable[[], object]) -> Iterator[None]:
    """Drawn by a clock, the line also shows during one long call that cannot report, such as the translation."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(_SECONDS_PER_TICK):
            tick()

    clock = threading.Thread(target=run, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()
