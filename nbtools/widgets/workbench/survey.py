"""The catalogue of surgeries, filled in behind the scenes, so that a slow dry run never freezes the widget."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.session.catalogue import Entry, definitions, try_out
from nbtools.session.session import Session
from nbtools.surgery.definition import Definition
from nbtools.widgets.errors import message_of
from nbtools.widgets.workbench.job import Cancelled
from nbtools.widgets.workbench.state import WorkbenchState
from nbtools.widgets.workbench.turns import TURNS

_PAUSE_SECONDS = 0.02
_QUIET_SECONDS = 0.2


class Survey:
    def __init__(self, desk: WorkbenchState, session: Session) -> None:
        self._desk, self._session = desk, session
        self._bundle: Bundle | None = None
        self._entries: dict[Definition, Entry | None] = {}

    def entries(self) -> list[tuple[Definition, Entry | None]]:
        """Each surgery with its entry for the current graphs. One that is `None` is on its way, with a redraw."""
        if (bundle := self._session.bundle) is not self._bundle:
            self._bundle, self._entries = bundle, {}
        known = definitions()
        if new := [each for each in known if each not in self._entries]:
            self._entries.update(dict.fromkeys(new))
            # Not at once, or it would compete with the undo that caused it, and with the next one.
            threading.Timer(_QUIET_SECONDS, self._try, (new, bundle, self._entries)).start()
        return [(each, self._entries[each]) for each in known]

    def _try(self, waiting: list[Definition], bundle: Bundle, entries: dict[Definition, Entry | None]) -> None:
        while waiting and self._is_wanted(entries):
            # A dry run gives way to a cell or a click's work, and starts again after it.
            with suppress(Cancelled):
                entries[waiting[0]] = self._entry(waiting[0], bundle, entries)
                waiting.pop(0)
                self._desk.redraw()
            time.sleep(_PAUSE_SECONDS)

    def _entry(self, definition: Definition, bundle: Bundle, entries: dict[Definition, Entry | None]) -> Entry:
        def give_way(_doing: str = "") -> None:
            if self._desk.job or TURNS.is_cell_waiting or not self._is_wanted(entries):
                raise Cancelled

        give_way()
        with TURNS.taken(give_way, cancel=lambda: None), progress.listening(give_way):
            try:
                return try_out(definition, bundle)
            except Exception as error:
                return Entry(definition, False, message_of(error))

    def _is_wanted(self, entries: dict[Definition, Entry | None]) -> bool:
        is_current = entries is self._entries and self._desk.session is self._session
        return is_current and threading.main_thread().is_alive()
