"""A click's work and a cell take turns, as two cells do.

The work runs on a thread, so that Cancel can be heard. But a session is not made for two threads, and an export's
patches hold for the whole process. So a cell waits for the work that is running, and work waits for the cell.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from IPython import get_ipython

_POLL_SECONDS = 0.05
# The Cancel button is of no use here: a kernel hears no click while a cell runs.
_WAITING = "Waiting for the widget's work. Interrupt the kernel to cancel that work and run this cell at once."


class _Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a cell can run another cell, as %%capture does
        self._cells = threading.local()
        self._cancel: Callable[[], None] = lambda: None
        self._watchers: WeakSet[Any] = WeakSet()
        self._shell: Any = None
        self.is_cell_waiting = False

    def watch_cells(self, watcher: Any) -> None:
        """Call `watcher.redraw()` after each cell, which may have defined a surgery or run a stage."""
        self._watchers.add(watcher)
        if (shell := get_ipython()) is not None and shell is not self._shell:
            self._shell = shell
            shell.events.register("pre_run_cell", self._before_cell)
            shell.events.register("post_run_cell", self._after_cell)
            # The cell that makes the first widget began before anyone listened.
            if any(frame.f_code.co_name == "run_cell_async" for frame, _ in traceback.walk_stack(None)):
                self._before_cell(None)

    @contextmanager
    def taken(self, waiting: Callable[[], None], cancel: Callable[[], None]) -> Iterator[None]:
        """Hold the turn. `waiting` is called until then, and may raise to give up. An interrupt calls `cancel`."""
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            waiting()
        try:
            self._cancel = cancel
            yield
        finally:
            self._cancel = lambda: None
            self._lock.release()

    def _before_cell(self, _info: object) -> None:
        self.is_cell_waiting = True
        try:
            if not self._lock.acquire(timeout=1):
                print(_WAITING, flush=True)
                self._lock.acquire()
        except KeyboardInterrupt:
            self._cancel()
            self._lock.acquire()
        finally:
            self.is_cell_waiting = False
        self._cells.depth = getattr(self._cells, "depth", 0) + 1

    def _after_cell(self, _result: object) -> None:
        try:
            for watcher in list(self._watchers):
                watcher.redraw()
        finally:
            # IPython announces no start for an empty cell.
            if getattr(self._cells, "depth", 0):
                self._cells.depth -= 1
                self._lock.release()


TURNS = _Turns()
