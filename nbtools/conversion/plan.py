"""What an export is going to make: its parts, their ports and their dynamic axes.

Inputs for a part, at any sizes, made from its plan alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbtools.base.display import Displayable
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ModelSpec
from nbtools.data.cases import Padding, build_mask
from nbtools.data.inputs import positions_from, random_features

BATCH = "batch_size"
LENGTH = "sequence_length"
PAST = "past_sequence_length"
TOTAL = "total_sequence_length"
SOURCE_LENGTH = "encoder_sequence_length"
SAMPLES = "num_samples"

LARGEST_TRIED = {BATCH: 260, LENGTH: 2100, PAST: 8400, SAMPLES: 48_000}


@dataclass(frozen=True)
class PortPlan:
    """An input or output of a graph."""

    name: str
    port: Port | None = None
    shape: tuple[int | str, ...] | None = None
    """An output may leave it to the trace."""
    keyword: str | None = None
    """The model's argument or output field, if that is not `name`. A cache entry has neither."""
    vocab_size: int | None = None
    """Set for token ids."""

    @property
    def role(self) -> Role | None:
        return self.port.role if self.port else None

    @property
    def cache_entry(self) -> Port | None:
        return self.port if self.port and self.port.layer is not None else None

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {index: dim for index, dim in enumerate(self.shape or ()) if isinstance(dim, str)}


@dataclass(frozen=True)
class Case:
    """Sizes at which to trace or to verify."""

    sizes: Mapping[str, int]
    padded: bool = False
    pads_right: bool = False
    """Whether a decoder's padding follows its tokens. An encoder's always does."""

    def size(self, dim: int | str) -> int:
        if dim == TOTAL:
            return self.sizes.get(PAST, 0) + self.sizes[LENGTH]
        return dim if isinstance(dim, int) else self.sizes[dim]

    def __str__(self) -> str:
        padding = ["padded on the right" if self.pads_right else "padded"] * self.padded
        return ", ".join([*(f"{axis}={size}" for axis, size in self.sizes.items()), *padding])


@dataclass(frozen=True)
class PartPlan:
    name: str
    inputs: tuple[PortPlan, ...]
    outputs: tuple[PortPlan, ...]
    traced: Case
    """Every size is 2 or more, since the tracer takes a 1 for a constant."""
    checks: tuple[Case, ...]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that the model gets on every call."""
    stacks: tuple[str, ...] = ()
    """The paths of its lists of repeated blocks. The cache ports belong to the last."""
    longest: Mapping[str, int] = field(default_factory=dict)
    """The largest size that the model is made for, by axis."""
    call: Callable[..., Mapping[str, Any]] = lambda model, **arguments: model(**arguments)
    """How the model computes this part."""
    least: Mapping[str, int] = field(default_factory=dict)
    draw: Callable[[Case], dict[str, np.ndarray]] | None = None
    """Makes up its inputs, where their roles do not say how."""
    is_guessed: bool = False
    """Whether its axes were found by trying, so that the model may refuse some sizes of them."""
    most_rows: int = LARGEST_TRIED[BATCH]
    """The largest batch that is quick enough to try."""
    large_checks: tuple[Case, ...] = ()
    """Tried last. An assumption of the trace that only these break still gets a case of its own, right at its edge."""

    def fits(self, case: Case) -> bool:
        is_enough = all(case.size(axis) >= size for axis, size in self.least.items())
        return is_enough and all(case.size(axis) <= size for axis, size in self.longest.items())

    def affords(self, case: Case) -> bool:
        """Whether one pass at these sizes is quick enough for every export to try."""
        largest = {**LARGEST_TRIED, BATCH: self.most_rows}
        return all(
            size <= max(largest.get(axis, largest[LENGTH]), 2 * self.traced.sizes.get(axis, 0))
            for axis, size in case.sizes.items()
        )

    def with_layers(self, count: int) -> PartPlan:
        """The plan for the first `count` blocks alone."""

        def kept(ports: tuple[PortPlan, ...]) -> tuple[PortPlan, ...]:
            return tuple(each for each in ports if not each.port or (each.port.layer or 0) < count)

        return replace(self, inputs=kept(self.inputs), outputs=kept(self.outputs))


@dataclass(frozen=True, repr=False)
class Plan(Displayable):
    parts: tuple[PartPlan, ...]
    spec: ModelSpec
    notes: tuple[str, ...] = ()
    assemble: Callable[[Bundle], Bundle] = lambda bundle: bundle
    """From the traced parts to the graphs that the user gets."""
    whole: PartPlan | None = None
    """The model as one pass, against which its chained parts are verified."""
    fallback: Plan | None = None
    """A plan with fewer dynamic axes, for when this one fails. Its last note says what it gives up."""


def sample(part: PartPlan, case: Case) -> dict[str, np.ndarray]:
    if part.draw:
        return part.draw(case)
    random = np.random.default_rng(list(case.sizes.values()))

    def array_for(each: PortPlan) -> np.ndarray:
        shape = [case.size(dim) for dim in each.shape or ()]
        if each.vocab_size:
            return random.integers(0, each.vocab_size, shape, np.int64)
        match each.role:
            case Role.MASK:
                return _mask(part, case, TOTAL)
            case Role.ENCODER_MASK:
                return _mask(part, case, SOURCE_LENGTH)
            case Role.POSITIONS:
                return np.ascontiguousarray(positions_from(_mask(part, case, TOTAL))[:, -case.size(LENGTH) :])
        return random_features(shape, random)

    return {each.name: array_for(each) for each in part.inputs}


def at_real_tokens(array: np.ndarray, output: PortPlan, part: PartPlan, case: Case) -> np.ndarray:
    """`array` without its padded positions, where values mean nothing and differ between attention kernels."""
    for index, axis in output.dynamic_axes.items():
        if axis != BATCH and output.port:
            return np.moveaxis(array, index, 1)[_mask(part, case, axis)[:, -case.size(axis) :] == 1]
    return array


def _mask(part: PartPlan, case: Case, axis: str) -> np.ndarray:
    """When padded, the first row is full and the last holds one token. A source is padded on the right."""
    is_source = axis == SOURCE_LENGTH
    role, total = (Role.ENCODER_MASK, case.size(axis)) if is_source else (Role.MASK, case.size(TOTAL))
    is_padded = case.padded and any(each.role == role for each in part.inputs)
    side: Padding = "right" if is_source or case.pads_right else "left"
    # PyTorch refuses the reversed stride that NumPy may leave on an axis of size 1.
    return build_mask(case.size(BATCH), total, side if is_padded else "none").copy()
