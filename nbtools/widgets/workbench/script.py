"""The Python that repeats what was clicked. A call is made and written down from the same arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from keyword import iskeyword
from typing import Any

from pydantic_core import to_jsonable_python

from nbtools import surgery as built_in
from nbtools.session.step import Step
from nbtools.surgery import Surgery


@dataclass(frozen=True)
class Named:
    """An argument that is written as `code`, such as a variable, in place of its `repr`."""

    code: str
    value: Any

    def __repr__(self) -> str:
        return self.code


class Script:
    def __init__(self, given: str = "") -> None:
        """`given` says what the variables that the script starts from are."""
        self._preamble = ["import nbtools as nb", "from nbtools import surgery as S", *([f"# {given}"] * bool(given))]
        self.lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join([*self._preamble, *self.lines])

    def needs(self, statement: str) -> None:
        if statement not in self._preamble:
            self._preamble.insert(0, statement)

    def call(self, written: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` and, if it succeeds, add `written(arguments)`."""
        result = function(*map(value_of, args), **{name: value_of(each) for name, each in kwargs.items()})
        self.lines.append(spelled(written, *args, **kwargs))
        return result


def spelled(function: str, /, *args: Any, **kwargs: Any) -> str:
    return f"{function}({', '.join([*map(repr, args), *starmap(_keyword, kwargs.items())])})"


def _keyword(name: str, value: Any) -> str:
    """A name in a recipe can be any text, and must not become code."""
    is_plain = name.isascii() and name.isidentifier() and not iskeyword(name)
    return f"{name}={value!r}" if is_plain else f"**{ {name: value}!r}"


def named_surgery(surgery: Surgery) -> Named:
    """A user's own surgery goes by its bare name, which `@S.define` left in their notebook."""
    prefix = "S." if getattr(built_in, surgery.name, None) is surgery.definition else ""
    return Named(spelled(prefix + surgery.name, **to_jsonable_python(surgery.parameters)), surgery)


def moves(applied: Sequence[Step], undone: Sequence[Step], now: Sequence[Step]) -> Iterator[str]:
    """The calls that take a session from the history `applied`, with `undone` to redo, to the history `now`."""
    known = [*applied, *undone]
    shared = sum(old is new for old, new in zip(known, now, strict=False))
    yield from ["s.undo()"] * (len(applied) - shared)
    yield from ["s.redo()"] * (shared - len(applied))
    yield from (spelled("s.apply", named_surgery(step.surgery)) for step in now[shared:])


def value_of(argument: Any) -> Any:
    return argument.value if isinstance(argument, Named) else argument
