"""Long work on a thread of its own, with progress and a way to stop it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from nbtools.base import progress
from nbtools.widgets.workbench.turns import TURNS

_TICK_SECONDS = 0.25


class Cancelled(KeyboardInterrupt):
    """Not an `Exception`, so nothing on the way wraps it, and all that is undone on an interrupt is undone."""


class Job:
    """Calls `on_tick` a few times a second, and at the end `on_end` with what was raised, if anything."""

    def __init__(
        self,
        title: str,
        work: Callable[[], object],
        on_tick: Callable[[], None],
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self.title = title
        self.doing = ""
        self.is_cancelled = False
        self._work, self._on_tick, self._on_end = work, on_tick, on_end
        self._started = time.monotonic()
        self._ended = threading.Event()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def start(self) -> None:
        for target in (self._run, self._tick):
            threading.Thread(target=target, name=f"nbtools: {self.title}", daemon=True).start()

    def cancel(self) -> None:
        """The work stops at its next report of progress."""
        self.is_cancelled = True

    def _hear(self, doing: str) -> None:
        if self.is_cancelled:
            raise Cancelled
        self.doing = doing

    def _run(self) -> None:
        raised: BaseException | None = None
        try:
            with TURNS.taken(lambda: self._hear("waiting for other work"), self.cancel), progress.listening(self._hear):
                self._hear("")
                self._work()
        except BaseException as error:
            raised = error
        self._ended.set()
        self._on_end(raised)

    def _tick(self) -> None:
        """Drawing here, and not in `_hear`, keeps it out of the model's trace and bounds the number of messages."""
        while not self._ended.wait(_TICK_SECONDS):
            self._on_tick()
