"""Record each click as the Python that repeats it. A call is run and written down from the same arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from nbtools import surgery as built_in
from nbtools.base.python_source import format_call
from nbtools.session.step import Step
from nbtools.surgery import Surgery
from nbtools.surgery.parameters import CALIBRATION


@dataclass(frozen=True)
class CodeArgument:
    """An argument that is recorded as `code`, such as a variable's name, in place of its `repr`."""

    code: str
    value: Any

    def __repr__(self) -> str:
        return self.code


class CodeRecorder:
    """The recorded lines of Python. `comment` heads them, and explains the variables that they start from."""

    def __init__(self, comment: str = "") -> None:
        self._preamble = ["import nbtools as nb", "from nbtools import surgery as S"]
        if comment:
            self._preamble.append(f"# {comment}")
        self.lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join([*self._preamble, *self.lines])

    def add_import(self, statement: str) -> None:
        """Put an import statement at the top, unless it is there already."""
        if statement not in self._preamble:
            self._preamble.insert(0, statement)

    def add_definition(self, statement: str) -> None:
        """Put a statement between the imports and the recorded lines, unless it is there already."""
        if statement not in self._preamble:
            self._preamble.append(statement)

    def call(self, code: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` and, if it succeeds, record the line `code(arguments)`."""
        result = function(*map(unwrap_argument, args), **{name: unwrap_argument(each) for name, each in kwargs.items()})
        self.lines.append(format_call(code, *args, **kwargs))
        return result


def surgery_argument(surgery: Surgery, data_path: str | None = None) -> CodeArgument:
    """Wrap a surgery with its source: `S.name(...)` if it is built in, and the bare name if it is the user's."""
    prefix = "S." if getattr(built_in, surgery.name, None) is surgery.definition else ""
    arguments = to_jsonable_python(surgery.parameters)
    if surgery.calibration is not None:
        # The data is never written down, so the code names its path, or else a variable for it.
        arguments[CALIBRATION] = data_path or CodeArgument(CALIBRATION, surgery.calibration)
    return CodeArgument(format_call(prefix + surgery.name, **arguments), surgery)


def format_history_change(applied: Sequence[Step], undone: Sequence[Step], now: Sequence[Step]) -> Iterator[str]:
    """Yield the calls that lead from the history `applied`, with `undone` left to redo, to the history `now`."""
    known = [*applied, *undone]
    shared = sum(old is new for old, new in zip(known, now, strict=False))
    yield from ["s.undo()"] * (len(applied) - shared)
    yield from ["s.redo()"] * (shared - len(applied))
    yield from (format_call("s.apply", surgery_argument(step.surgery)) for step in now[shared:])


def unwrap_argument(argument: Any) -> Any:
    """Return the value that the function is really called with. A list or a dict may hold `CodeArgument`s."""
    if type(argument) is list:
        return [unwrap_argument(each) for each in argument]
    if type(argument) is dict:
        return {name: unwrap_argument(each) for name, each in argument.items()}
    return argument.value if isinstance(argument, CodeArgument) else argument
