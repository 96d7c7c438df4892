"""What all plots share: the colours, the figure class, and helpers that make user text safe to draw."""

from __future__ import annotations

import sys
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, RED, GREEN, GREY = "#3a76c4", "#d9822b", "#c93c3c", "#2e8b57", "#8a8f98"

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Pass this to every label that holds user text, or a `$` in it would start a formula."""


class Plot(Figure):
    """A figure that displays itself in a notebook."""

    def _repr_png_(self) -> bytes:
        """Render to PNG. Without this, a notebook shows figures only after pyplot has been used."""
        picture = BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def draw_log_bars(
    axes: Axes, positions: np.ndarray, values: np.ndarray, colours: list[str], floor: float, tolerance: float
) -> None:
    """Draw bars on a log scale that runs from `floor` to above `tolerance`. An infinite value fills the height."""
    top = 10 * max(values[np.isfinite(values)].max(initial=0), tolerance, 100 * floor)
    axes.bar(positions, values.clip(floor, top), color=colours, width=0.75)
    axes.set(yscale="log", ylim=(floor, top), xlim=(positions[0] - 0.7, positions[-1] + 0.7))
    axes.spines[["top", "right"]].set_visible(False)


def format_token(token: str, max_length: int = 14) -> str:
    """Make a token's white space visible, escape the characters that the font lacks, and truncate it."""
    shown = "".join(map(_format_character, token)) or "∅"
    return shown if len(shown) <= max_length else shown[: max_length - 1] + "…"


def format_text(text: str, max_length: int) -> str:
    """Format a text like `format_token`, but keep plain spaces between its words."""
    words = " ".join(format_token(word, max_length) for word in text.split())
    return words if len(words) <= max_length else words[: max_length - 1] + "…"


def format_path(path: str, max_length: int) -> str:
    """Format a path like `format_text`, but truncate its start, since the end is the informative part."""
    shown = format_text(path, sys.maxsize)
    return shown if len(shown) <= max_length else "…" + shown[1 - max_length :]


def _format_character(character: str) -> str:
    if character == " ":
        return "·"
    is_drawn = character.isprintable() and ord(character) in _load_font_charset()
    return character if is_drawn else character.encode("unicode_escape").decode()


@cache
def _load_font_charset() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap())
