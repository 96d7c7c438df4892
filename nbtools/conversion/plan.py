"""What an export is going to make: its parts, their ports and their dynamic axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbtools.base.display import Displayable
from nbtools.bundle.bundle import Bundle, TextFacts
from nbtools.bundle.forward import ForwardFacts
from nbtools.bundle.roles import Port, Role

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
    text: TextFacts | None = None
    notes: tuple[str, ...] = ()
    assemble: Callable[[Bundle], Bundle] = lambda bundle: bundle
    """From the traced parts to the graphs that the user gets."""
    forward: ForwardFacts | None = None
    whole: PartPlan | None = None
    """The model as one pass, against which its chained parts are verified."""
    fallback: Plan | None = None
    """A plan with fewer dynamic axes, for when this one fails. Its last note says what it gives up."""
