"""Run a click's work on a background thread, with progress and cancellation, but never during a cell.

The work needs its own thread so that the kernel can still receive a click on Cancel. But a session is not thread-safe,
and an export's patches affect the whole process. So cells and jobs share one lock, `KERNEL_LOCK`.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from typing import Any, Protocol
from weakref import WeakSet

from IPython import get_ipython

from nbtools.base import progress

_POLL_SECONDS = 0.05
_TICK_SECONDS = 0.25
# The message does not mention Cancel, because the kernel receives no clicks while a cell runs.
_WAITING = "Waiting for the widget's work. Interrupt the kernel to cancel that work and run this cell at once."


class _Redrawable(Protocol):
    """A widget that can draw itself again."""

    def redraw(self) -> None: ...


class _KernelLock:
    """A lock that IPython's cell hooks hold while a cell runs, and that a job holds while it works."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a cell can run another cell, as %%capture does
        self._cells = threading.local()
        self._cancel: Callable[[], None] = lambda: None
        self._watchers: WeakSet[_Redrawable] = WeakSet()
        self._shell: Any = None
        self.is_cell_waiting = False

    def watch_cells(self, watcher: _Redrawable) -> None:
        """Call `watcher.redraw()` after each cell, which may have defined a surgery or run a stage."""
        self._watchers.add(watcher)
        if (shell := get_ipython()) is not None and shell is not self._shell:
            self._shell = shell
            shell.events.register("pre_run_cell", self._before_cell)
            shell.events.register("post_run_cell", self._after_cell)
            # The cell that creates the first widget started before the hooks were registered.
            if any(frame.f_code.co_name == "run_cell_async" for frame, _ in traceback.walk_stack(None)):
                self._before_cell(None)

    @contextmanager
    def hold(self, on_wait: Callable[[], None], cancel: Callable[[], None]) -> Iterator[None]:
        """Hold the lock for a job.

        Args:
            on_wait: Called repeatedly until the lock is free. It may raise to give up.
            cancel: Called if the user interrupts a cell that is waiting for this job.
        """
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            on_wait()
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
            # IPython fires no `pre_run_cell` for an empty cell.
            if getattr(self._cells, "depth", 0):
                self._cells.depth -= 1
                self._lock.release()


KERNEL_LOCK = _KernelLock()


class Cancelled(KeyboardInterrupt):
    """Raised inside a cancelled job. It is a `KeyboardInterrupt`, so the library cleans up as it does on Ctrl-C."""


def shield_from_cancel() -> AbstractContextManager[None]:
    """Keep Cancel out of a block. A redraw needs this, since it runs on a job's thread once the session has changed."""
    return progress.listening(lambda _activity: None)


def start_thread(name: str, target: Callable[[], object], *, daemon: bool = True) -> None:
    """Run `target` on a thread whose messages to the browser answer the click or the cell that started it.

    ipykernel labels a plain thread's messages as answers to its latest request. If that is a reloaded page asking for
    a widget's whole state, the page takes a mere update for that state, and cannot build the widget.
    """

    def run() -> None:
        with shield_from_cancel():  # The context may come from another job, with its listener.
            target()

    threading.Thread(target=copy_context().run, args=(run,), name=f"nbtools: {name}", daemon=daemon).start()


class BackgroundJob:
    """Runs `work` on a thread. Calls `on_tick` a few times a second, then `on_end` with the exception, if any."""

    def __init__(
        self,
        title: str,
        work: Callable[[], object],
        on_tick: Callable[[], None],
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self.title = title
        self.activity = ""
        self.is_cancelled = False
        self._work = work
        self._on_tick = on_tick
        self._on_end = on_end
        self._started = time.monotonic()
        self._ended = threading.Event()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def start(self) -> None:
        for target in (self._run, self._tick):
            start_thread(self.title, target)

    def cancel(self) -> None:
        """Ask the work to stop at its next progress report."""
        self.is_cancelled = True

    def _on_progress(self, activity: str) -> None:
        if self.is_cancelled:
            raise Cancelled
        self.activity = activity

    def _run(self) -> None:
        raised: BaseException | None = None
        try:
            with (
                KERNEL_LOCK.hold(lambda: self._on_progress("waiting for other work"), self.cancel),
                progress.listening(self._on_progress),
            ):
                self._on_progress("")
                self._work()
        except BaseException as error:
            raised = error
        self._ended.set()
        self._on_end(raised)

    def _tick(self) -> None:
        """Redraw on a timer, not on each progress report, to stay out of the model's trace and limit the messages."""
        while not self._ended.wait(_TICK_SECONDS):
            self._on_tick()
