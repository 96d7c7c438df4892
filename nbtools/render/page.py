"""The `Page`, a format-neutral description of a result, and the registry of the functions that build one.

Every string in a page is plain text, never markup.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Tone = Literal["plain", "quiet", "good", "warning", "bad"]

# Control characters other than tab and line feed, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Text:
    """A paragraph. Its tone sets the colour in HTML."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Code:
    """Preformatted text."""

    text: str


@dataclass(frozen=True)
class Picture:
    """An image. It shows only in HTML."""

    data: bytes
    mime_type: str
    description: str


Cell = str | Picture | list[str]
"""The entries of a list stand on lines of their own in HTML, and on one line in text."""


@dataclass(frozen=True)
class Table:
    """Rows of cells. A header whose cells are all empty is left out."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Audio:
    """An audio player in HTML, and its label in text."""

    wav: bytes
    label: str


@dataclass(frozen=True)
class Collapsible:
    """A section that starts closed in HTML. Text shows only its summary."""

    summary: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """A title and its blocks. A page can be a block of another page."""

    title: str
    blocks: Sequence[Block] = ()


Block = Text | Code | Table | Picture | Audio | Collapsible | Page

Describer = TypeVar("Describer", bound=Callable[[Any], Page])
_describers: dict[str, Callable[[Any], Page]] = {}


def printable(text: str) -> str:
    """Escape the characters of `text` that a terminal or a browser would interpret or drop."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def plot_picture(plot: Any, description: str = "The parity plot") -> Picture:
    """Render a figure to PNG, to embed it in a page."""
    return Picture(plot._repr_png_(), "image/png", description)


def describes(class_name: str) -> Callable[[Describer], Describer]:
    """Register the function that builds a result's page. The key is a class name, to avoid importing torch."""

    def register(describer: Describer) -> Describer:
        _describers[class_name] = describer
        return describer

    return register


def describe(result: object) -> Page:
    """Build the page of `result`, with the function registered for its class or the nearest base class."""
    if isinstance(result, Page):
        return result
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _describers)
    return _describers[name](result)
