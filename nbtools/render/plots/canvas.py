"""What every plot shares: a figure that shows by itself, and users' text kept as text."""

from __future__ import annotations

import sys
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

BLUE, ORANGE, RED, GREEN, GREY = "#3a76c4", "#d9822b", "#c93c3c", "#2e8b57", "#8a8f98"

AS_TEXT = {"parse_math": False, "usetex": False}
"""For every label that holds a user's text, or a `$` in it would start a formula."""


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook knows how to show a figure only once pyplot has been used."""
        picture = BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def log_bars(axes: Any, places: np.ndarray, values: np.ndarray, colours: list[str], floor: float, reach: float) -> None:
    """On a log scale. A value that is not finite fills the height."""
    top = 10 * max(values[np.isfinite(values)].max(initial=0), reach, 100 * floor)
    axes.bar(places, values.clip(floor, top), color=colours, width=0.75)
    axes.set(yscale="log", ylim=(floor, top), xlim=(places[0] - 0.7, places[-1] + 0.7))
    axes.spines[["top", "right"]].set_visible(False)


def visible(token: str, longest: int = 14) -> str:
    """`token` with its white space shown, and escapes for the characters that the font lacks."""
    shown = "".join(map(_visible_character, token)) or "∅"
    return shown if len(shown) <= longest else shown[: longest - 1] + "…"


def legible(text: str, longest: int) -> str:
    """`visible` for a text of several words, which keeps plain spaces between them."""
    words = " ".join(visible(word, longest) for word in text.split())
    return words if len(words) <= longest else words[: longest - 1] + "…"


def tail(path: str, longest: int) -> str:
    """`legible` for a module's path, whose end says the most."""
    shown = legible(path, sys.maxsize)
    return shown if len(shown) <= longest else "…" + shown[1 - longest :]


def _visible_character(character: str) -> str:
    if character == " ":
        return "·"
    is_drawn = character.isprintable() and ord(character) in _drawn()
    return character if is_drawn else character.encode("unicode_escape").decode()


@cache
def _drawn() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap())
