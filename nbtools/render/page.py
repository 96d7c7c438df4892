"""The one structure from which both text and HTML are made. Every string in it is plain text, never markup."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Tone = Literal["plain", "quiet", "good", "warning", "bad"]

# Control characters but the tab and the line feed, overrides of the writing direction, and what UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Picture:
    """An image for HTML; text shows nothing in its place."""

    data: bytes
    mime_type: str
    description: str


@dataclass(frozen=True)
class Audio:
    """A player for HTML; text shows its label."""

    wav: bytes
    label: str


@dataclass(frozen=True)
class Fold:
    """Detail that starts closed in HTML. Text shows only its summary."""

    summary: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    title: str
    blocks: Sequence[Block] = ()


Block = Text | Code | Table | Picture | Audio | Fold | Page

Describer = TypeVar("Describer", bound=Callable[[Any], Page])
_describers: dict[str, Callable[[Any], Page]] = {}


def printable(text: str) -> str:
    """`text` with escapes for the characters that a terminal or a browser would obey or drop."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def plot_picture(plot: Any, description: str = "The parity plot") -> Picture:
    """A plot, for a page that is shown where no figure can be."""
    return Picture(plot._repr_png_(), "image/png", description)


def describes(class_name: str) -> Callable[[Describer], Describer]:
    """Register how a result reads. It goes by class name, since importing some of the classes imports torch."""

    def register(describer: Describer) -> Describer:
        _describers[class_name] = describer
        return describer

    return register


def describe(result: object) -> Page:
    if isinstance(result, Page):
        return result
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _describers)
    return _describers[name](result)
