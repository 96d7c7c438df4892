"""What an export is going to make: its parts, their ports and their dynamic axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nbtools.base.display import Displayable
from nbtools.bundle.bundle import Bundle, TextFacts
from nbtools.bundle.roles import Port

BATCH = "batch_size"
LENGTH = "sequence_length"
PAST = "past_sequence_length"
TOTAL = "total_sequence_length"
SOURCE_LENGTH = "encoder_sequence_length"

_LARGEST_TRIED = {BATCH: 260, LENGTH: 2100, PAST: 8400}


@dataclass(frozen=True)
class PortPlan:
    """An input or output of a graph."""

    name: str
    port: Port
    shape: tuple[int | str, ...]
    keyword: str | None = None
    """The model's argument or output field, if that is not `name`. A cache entry has neither."""
    vocab_size: int | None = None
    """Set for token ids."""

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {index: dim for index, dim in enumerate(self.shape) if isinstance(dim, str)}


@dataclass(frozen=True)
class Case:
    """Sizes at which to trace or to verify."""

    sizes: Mapping[str, int]
    padded: bool = False

    def size(self, dim: int | str) -> int:
        if dim == TOTAL:
            return self.sizes.get(PAST, 0) + self.sizes[LENGTH]
        return dim if isinstance(dim, int) else self.sizes[dim]

    @property
    def is_affordable(self) -> bool:
        """Whether one pass at these sizes is quick enough for every export to try."""
        return all(size <= _LARGEST_TRIED.get(axis, _LARGEST_TRIED[LENGTH]) for axis, size in self.sizes.items())

    def __str__(self) -> str:
        return ", ".join([*(f"{axis}={size}" for axis, size in self.sizes.items()), *["padded"] * self.padded])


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

    def fits(self, case: Case) -> bool:
        return all(case.size(axis) <= size for axis, size in self.longest.items())

    def with_layers(self, count: int) -> PartPlan:
        """The plan for the first `count` blocks alone."""

        def kept(ports: tuple[PortPlan, ...]) -> tuple[PortPlan, ...]:
            return tuple(each for each in ports if (each.port.layer or 0) < count)

        return replace(self, inputs=kept(self.inputs), outputs=kept(self.outputs))


@dataclass(frozen=True, repr=False)
class Plan(Displayable):
    parts: tuple[PartPlan, ...]
    text: TextFacts
    notes: tuple[str, ...] = ()
    assemble: Callable[[Bundle], Bundle] = lambda bundle: bundle
    """From the traced parts to the graphs that the user gets."""
