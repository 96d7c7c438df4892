"""Carry out the edits on a view's cards: preview them, check their parity, apply and undo them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.view.hosts import EditPreview
from nbtools.session.edit_forms import EditForm, list_edits
from nbtools.session.state import EditableSession

Recorder = Callable[[str], AbstractContextManager[object]]
"""Takes a line of Python, and gives the context in which that change is made."""


class SessionEditor:
    """Edits a session from the state that it has now. After any change, `follow_session` gives the next editor."""

    def __init__(self, session: EditableSession, record: Recorder = nullcontext) -> None:
        self._session, self._record = session, record
        self.parts = session.bundle
        self.inspector = session.inspector

    @property
    def is_current(self) -> bool:
        return self._session.bundle is self.parts

    @property
    def undoable(self) -> str:
        return history[-1].surgery.name if (history := self._session.history) else ""

    @property
    def redoable(self) -> str:
        return undone[0].surgery.name if (undone := self._session.undone) else ""

    def follow_session(self) -> SessionEditor:
        return SessionEditor(self._session, self._record)

    def observe(self, callback: Callable[[], None]) -> Callable[[], None]:
        return self._session.observe(callback)

    def list_edits(self, part: str, target: ir.Node | ir.Value | str) -> Sequence[EditForm]:
        return list_edits(self.parts, part, target, self._session.history)

    def preview(self, form: EditForm, texts: Mapping[str, str]) -> EditPreview:
        self._require_current()
        step = form.preview(self._session, texts)
        return EditPreview(form.write_code(texts), step, step.view(), step.notes)

    def check_parity(self, preview: EditPreview) -> EditPreview:
        try:
            return replace(preview, parity=preview.step.parity())
        except Error as error:
            return replace(preview, obstacle=f"Parity is not known. {error}")

    def apply(self, preview: EditPreview) -> None:
        self._change(preview.code, lambda: self._session.apply(preview.step))

    def undo(self) -> None:
        self._change("s.undo()", self._session.undo)

    def redo(self) -> None:
        self._change("s.redo()", self._session.redo)

    def _change(self, code: str, change: Callable[[], object]) -> None:
        self._require_current()
        with self._record(code):
            change()

    def _require_current(self) -> None:
        if not self.is_current:
            raise Error("The session has changed since this view was made. Show its current graph, and edit that.")
