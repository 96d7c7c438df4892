"""The test cases that a forward model gets besides its plan's: every padding, a long text, and many varied rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nbtools.bundle.forward import InputFacts
from nbtools.conversion.plan import LENGTH, Case, PartPlan
from nbtools.data.cases import LONG_TEXT, MOST_ROWS, SHORT_CASES, Padding, build_mask
from nbtools.runtime.feeding import Arrays

# For the case of many rows: about a second of one core, and arrays that are quick to compare.
_MOST_MULTIPLICATIONS = 2e10
_MOST_NUMBERS = 8_000_000
_MOST_COMBINATIONS = 2**16
_NUMBERS_PER_POSITION = 256
"""About as many pixel values or audio samples as cost a model what one token does."""
_ROW_LENGTH = 8


@dataclass(frozen=True)
class VariedCase(Case):
    """Its rows differ from each other more than noise does, so that a branch on the data goes each way."""

    def __str__(self) -> str:
        return str(Case(self.sizes)) + f", padded on the {'right' if self.pads_right else 'left'}" * self.padded

    def vary(self, inputs: Mapping[str, InputFacts], arrays: Arrays) -> Arrays:
        random, varied = np.random.default_rng(1), dict(arrays)
        padding: Padding = "none" if not self.padded else "right" if self.pads_right else "left"
        for name, array in arrays.items():
            each = inputs[name]
            if is_text_mask(each):
                varied[name] = build_mask(len(array), array.shape[1], padding).astype(array.dtype)
            elif each.kind == "values" and array.dtype.kind == "f" and array.ndim > 1:
                # The mean of a long row of noise is always the same. So every other row gets levels of its own.
                levels = random.uniform(*each.span, [*array.shape[:2], *[1] * (array.ndim - 2)])
                if array.ndim == 3:
                    levels = random.uniform(*each.span, [len(array), 1, array.shape[2]])
                shares = random.uniform(0, 0.9, len(array)) * (np.arange(len(array)) % 2)
                shares = shares.reshape(-1, *[1] * (array.ndim - 1))
                varied[name] = (array * (1 - shares) + levels * shares).astype(array.dtype)
        return varied


def is_text_mask(spec: InputFacts) -> bool:
    return spec.kind == "mask" and len(spec.shape) == 2 and str(spec.shape[1]).endswith(LENGTH)


def list_varied_cases(
    part: PartPlan, inputs: Mapping[str, InputFacts], weight_count: int, outputs_per_row: int
) -> Iterator[VariedCase]:
    traced, specs = part.traced.sizes, [inputs[each.name] for each in part.inputs]
    batches = [axis for axis in traced if any(each.dynamic_axes.get(0) == axis for each in part.inputs)]
    lengths = [axis for axis in traced if axis.endswith(LENGTH) and axis not in batches]
    is_masked = any(map(is_text_mask, specs))

    def build_case(rows: int, length: int, padding: Padding, axes: list[str] = lengths) -> VariedCase:
        limited = {axis: max(part.least.get(axis, 1), min(length, part.longest.get(axis, length))) for axis in axes}
        padding = padding if is_masked else "none"
        return VariedCase(
            {**traced, **dict.fromkeys(batches, rows), **limited},
            padded=padding != "none",
            pads_right=padding == "right",
        )

    if lengths:
        yield from (build_case(each.rows, each.length, each.padding) for each in SHORT_CASES if each.rows > 1)
    others = [axis for axis in traced if axis not in batches]
    if long_axes := lengths or (
        others if part.is_guessed and len(others) == 1 and traced[others[0]] < LONG_TEXT else []
    ):
        long = build_case(1, LONG_TEXT, "none", long_axes)
        if lengths or _count_numbers(part, long) <= _MOST_NUMBERS:
            yield long
    if batches:
        one = build_case(1, _ROW_LENGTH, "none")
        numbers = _count_numbers(part, one)
        tokens = _ROW_LENGTH * len(lengths)
        affordable = _MOST_MULTIPLICATIONS / max(1, weight_count * max(1, tokens + numbers // _NUMBERS_PER_POSITION))
        # Short texts with as many tokens as the long one cost no more than it does.
        affordable = max(affordable, LONG_TEXT / tokens if tokens and numbers < _NUMBERS_PER_POSITION else 0)
        limits = _MOST_NUMBERS / max(numbers, outputs_per_row, 1), _MOST_COMBINATIONS ** (1 / len(batches))
        if (rows := int(min(MOST_ROWS, affordable, *limits))) > max(traced[axis] for axis in batches) + 3:
            yield build_case(rows, _ROW_LENGTH, "right")


def _count_numbers(part: PartPlan, case: Case) -> int:
    return sum(int(np.prod([case.size(dim) for dim in each.shape or ()])) for each in part.inputs)
