"""The parts of a `Session` that saving, reports and views use, so that they need not import that class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.identity import Lineage
from nbtools.bundle.storage.manifest import FailedParity
from nbtools.graph.diff import Diff
from nbtools.graph.view import View
from nbtools.parity.result import Parity
from nbtools.session.inspection import Inspector
from nbtools.session.revision import Revision
from nbtools.session.step import History, Step
from nbtools.surgery import Surgery
from nbtools.tasks.task import Task


class SessionState(Protocol):
    lineage: Lineage

    @property
    def bundle(self) -> Bundle: ...

    @property
    def history(self) -> History: ...

    @property
    def undone(self) -> History: ...

    @property
    def recipe(self) -> Recipe: ...

    @property
    def failures(self) -> list[FailedParity]: ...

    @property
    def task(self) -> Task: ...

    def parity(self, *, reference: Any) -> Parity: ...

    def diff(self) -> Diff: ...

    def view(self) -> View: ...


class EditableSession(SessionState, Protocol):
    """What the edits on a view's cards call."""

    @property
    def inspector(self) -> Inspector: ...

    def preview(self, surgery: Surgery) -> Step: ...

    def keep_in_float32(self, name: str, *, preview: bool) -> Revision: ...

    def apply(self, surgery: Step | Revision) -> Step: ...

    def undo(self) -> Step: ...

    def redo(self) -> Step: ...

    def observe(self, callback: Callable[[], None]) -> Callable[[], None]: ...
