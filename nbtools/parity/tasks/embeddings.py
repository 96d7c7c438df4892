"""Embeddings, by what they are for: how alike they find the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.wording import counted
from nbtools.generation.features import image_processor_in
from nbtools.parity.measurements import COSINE, Exhibit
from nbtools.parity.tasks.trial import ForwardTrial
from nbtools.runtime.feeding import Arrays

EMBEDDING = "sentence_embedding"


@dataclass(frozen=True, eq=False, kw_only=True)
class Similarities(Exhibit):
    title: str
    rows: list[str]
    columns: list[str]
    expected: np.ndarray
    actual: np.ndarray


def directions(array: np.ndarray) -> np.ndarray:
    """Each row as a vector of length 1. Scores of one number each form one vector together."""
    rows = np.atleast_2d(array).astype(np.float64)
    rows = rows.reshape(1, -1) if rows[0].size == 1 else rows.reshape(len(rows), -1)
    with np.errstate(invalid="ignore"):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-300)


def cosine_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """1 - cosine, in the mean over the rows. Half the squared distance is the same, and keeps its small digits."""
    distance = (np.square(directions(expected) - directions(actual)).sum(axis=1) / 2).mean()
    return float(np.nan_to_num(distance, nan=np.inf))


def similarities(expected: Arrays, actual: Arrays, name: str, labels: Sequence[str] = ()) -> Similarities:
    """Shows the output `name`, and measures the worst of all."""
    harm, worst = max((cosine_distance(expected[each], actual[each]), each) for each in expected)
    theirs, ours = directions(expected[name]), directions(actual[name])
    rows = list(labels) if len(labels) == len(theirs) else [f"input {row}" for row in range(len(theirs))]
    return Similarities(
        summary=f"Over {counted(len(rows), 'input')}, the mean cosine with PyTorch is {1 - harm:.6f} ({worst}).",
        harm=harm,
        measure=COSINE,
        title=f"cosine between the inputs, by their {name}",
        rows=rows,
        columns=rows,
        expected=theirs @ theirs.T,
        actual=ours @ ours.T,
    )


def texts_in(arrays: Arrays, tokenizer: Any) -> list[str]:
    rows = arrays["input_ids"]
    return tokenizer.batch_decode(rows, skip_special_tokens=True) if tokenizer else list(map(str, rows.tolist()))


class SentenceTrial(ForwardTrial):
    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """A model that embeds both texts and images takes them in turn."""
        if isinstance(inputs, list | tuple) and image_processor_in(self.configs.processor):
            groups = [[each for each in inputs if isinstance(each, str) == is_text] for is_text in (True, False)]
            return [self.prepared(group, given) for group in groups if group] or super().passes(inputs, given)
        (whole,) = super().passes(inputs, given)
        kinds = [{name: whole[name] for name in whole if (name == "pixel_values") == is_it} for is_it in (False, True)]
        return [kind for kind in kinds if kind.keys() & self.facts.inputs.keys()]

    def call(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        return embed(self.model, **tensors)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        labels = [label for arrays in self.feeds for label in self._labels(arrays)]
        name = EMBEDDING if EMBEDDING in expected else next(iter(expected))
        return similarities({name: expected[name]}, actual, name, labels)

    def _labels(self, arrays: Arrays) -> list[str]:
        if "input_ids" in arrays:
            return texts_in(arrays, self.configs.tokenizer)
        return [f"image {row}" for row in range(len(arrays["pixel_values"]))]


def embed(model: Any, /, **features: Any) -> Mapping[str, Any]:
    outputs: Mapping[str, Any] = model({**features, "modality": "image" if "pixel_values" in features else "text"})
    return outputs
