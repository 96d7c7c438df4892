"""What a view asks of the session behind it. That layer lies above this one, so these are protocols."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from nbtools.graph.numbers.results import Numbers
from nbtools.graph.view.comparison import Comparison


@dataclass(frozen=True)
class FormField:
    """A text field of a form.

    Attributes:
        value: What it holds at first.
        choices: If set, it is a menu of these.
        completes: The kinds of name that it takes: `"value"` or `"operator"`.
        candidates: The names of those kinds that may stand here.
    """

    name: str
    label: str
    value: str = ""
    placeholder: str = ""
    choices: Sequence[str] = ()
    completes: Sequence[str] = ()
    candidates: Sequence[str] = ()


class ModelRunner(Protocol):
    """Runs one state of a model."""

    def __call__(self, inputs: Any = None, **kwargs: Any) -> Numbers:
        """Run with the arguments of `s.inspect`."""

    @property
    def bundle(self) -> Mapping[str, ir.Model]:
        """The graphs whose values a run has."""

    @property
    def task(self) -> Any:
        """The kind of model, which says what it reads and whether it generates."""

    @property
    def state_name(self) -> str:
        """Which step of the history the graphs come from."""

    @property
    def runtime_options(self) -> object:
        """The device and the threads that the next run gets."""


class EditForm(Protocol):
    """An edit that fits a node, a value or a module. Several may be of one `kind`, such as `"attribute"`."""

    @property
    def kind(self) -> str: ...

    @property
    def title(self) -> str: ...

    @property
    def help(self) -> str: ...

    @property
    def fields(self) -> Sequence[FormField]: ...

    def write_code(self, texts: Mapping[str, str]) -> str:
        """Write the Python that applies the edit. It raises an `Error` if a field cannot be read."""


@dataclass(frozen=True, eq=False)
class EditPreview:
    """An edit that has run on a copy of the graphs.

    Attributes:
        code: The Python that applies it.
        step: The previewed `Step`.
        parity: Its `Parity`, once that is measured.
        obstacle: Why parity cannot be measured.
    """

    code: str
    step: Any
    comparison: Comparison
    notes: Sequence[str] = ()
    parity: Any = None
    obstacle: str = ""


class Editor(Protocol):
    """Edits a session, starting from the state that a view shows."""

    @property
    def parts(self) -> Mapping[str, ir.Model]: ...

    @property
    def inspector(self) -> ModelRunner: ...

    @property
    def is_current(self) -> bool:
        """Whether the session is still in that state. Only then can it be edited."""

    @property
    def undoable(self) -> str:
        """The name of the step that `undo` would take back; empty if there is none."""

    @property
    def redoable(self) -> str: ...

    def follow_session(self) -> Editor:
        """Create the editor of the session's current state."""

    def observe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` whenever the session changes. Return the function that stops that."""

    def list_edits(self, part: str, target: ir.Node | ir.Value | str) -> Sequence[EditForm]:
        """List the edits that fit a node, a value, or the module with this path."""

    def preview(self, form: Any, texts: Mapping[str, str]) -> EditPreview:
        """Run one of the listed edits on a copy. It raises an `Error` with the reason if the edit is refused."""

    def check_parity(self, preview: EditPreview) -> EditPreview: ...

    def apply(self, preview: EditPreview) -> None: ...

    def undo(self) -> None: ...

    def redo(self) -> None: ...
