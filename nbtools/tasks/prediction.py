"""What `s.predict` returns: the outputs of one pass, and the answer that they give for each input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.display import Displayable

Box = tuple[float, float, float, float]
"""The left, top, right and bottom edges, as fractions of the image."""


@dataclass(frozen=True, eq=False)
class Answer:
    """What a model says about one input.

    Attributes:
        input: The input's text, its file or its number.
        text: A transcript, a span of the context, or a sentence about the output.
        scores: Labels with their scores, best first, or in the order of the text for a model that labels tokens.
        picture: The image as the model saw it, made small, as (height, width, 3) bytes.
        boxes: For a detector, the box of each of `scores`.
        overlay: A mask, a class for each pixel or a depth map, which covers `picture`.
    """

    input: str
    text: str = ""
    scores: Sequence[tuple[str, float]] = ()
    picture: np.ndarray | None = None
    boxes: Sequence[Box] = ()
    overlay: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayable):
    """The result of one pass.

    Attributes:
        outputs: The graphs' outputs by name, as `run` returns them.
        answers: One for each input, in their order. It is empty if nothing says what the outputs mean.
        measure: What the answers' scores are, such as "Probability".
        note: Names the inputs that were not the user's: built-in samples or dummy inputs.
    """

    outputs: Mapping[str, Any]
    answers: Sequence[Answer] = ()
    measure: str = "Probability"
    note: str = ""


def rank_scores(scores: np.ndarray, count: int = 5) -> list[tuple[int, float]]:
    """Return the index and the value of the highest scores, best first."""
    return [(index, float(scores[index])) for index in np.argsort(-scores, kind="stable")[:count].tolist()]
