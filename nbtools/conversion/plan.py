"""The plan of an export: its graphs, their inputs, outputs and dynamic axes, and the sizes to trace and verify at.

`build_inputs` builds dummy inputs for a graph at any sizes, from its plan alone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbtools.base.display import Displayable
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ModelSpec
from nbtools.data.cases import Padding, build_mask
from nbtools.data.inputs import compute_position_ids, draw_random_features

BATCH = "batch_size"
LENGTH = "sequence_length"
PAST = "past_sequence_length"
TOTAL = "total_sequence_length"
SOURCE_LENGTH = "encoder_sequence_length"
SAMPLES = "num_samples"

LARGEST_TRIED = {BATCH: 260, LENGTH: 2100, PAST: 8400, SAMPLES: 48_000}
"""The largest size of each axis that verification runs. Any other axis has the limit of `LENGTH`."""


@dataclass(frozen=True)
class PortPlan:
    """An input or output of a graph."""

    name: str
    port: Port | None = None
    shape: tuple[int | str, ...] | None = None
    """A text is a dynamic axis. An output may have `None`, and then keeps its traced shape."""
    keyword: str | None = None
    """The model's argument or output field, if that is not `name`. KV cache entries use neither."""
    vocab_size: int | None = None
    """Set for token ids."""

    @property
    def role(self) -> Role | None:
        return self.port.role if self.port else None

    @property
    def cache_entry(self) -> Port | None:
        """Its place in the KV cache, or `None` if it is not part of the cache."""
        return self.port if self.port and self.port.layer is not None else None

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {index: dim for index, dim in enumerate(self.shape or ()) if isinstance(dim, str)}


@dataclass(frozen=True)
class Case:
    """A test case: the size of each dynamic axis, and the padding, at which to trace or to verify."""

    sizes: Mapping[str, int]
    padded: bool = False
    pads_right: bool = False
    """Whether a decoder's padding follows its tokens. An encoder's always does."""

    def size(self, dim: int | str) -> int:
        """Resolve one entry of a planned shape to a number."""
        if dim == TOTAL:
            return self.sizes.get(PAST, 0) + self.sizes[LENGTH]
        return dim if isinstance(dim, int) else self.sizes[dim]

    def __str__(self) -> str:
        padding = ["padded on the right" if self.pads_right else "padded"] * self.padded
        return ", ".join([*(f"{axis}={size}" for axis, size in self.sizes.items()), *padding])


@dataclass(frozen=True)
class PartPlan:
    """The plan for one graph, such as an encoder or a decoder."""

    name: str
    inputs: tuple[PortPlan, ...]
    outputs: tuple[PortPlan, ...]
    traced: Case
    """The sizes to trace at. Each is 2 or more, since the tracer treats a size of 1 as a constant."""
    checks: tuple[Case, ...]
    """The test cases to verify at."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that the model gets on every call."""
    stacks: tuple[str, ...] = ()
    """The paths of its lists of repeated blocks. The KV cache belongs to the last of them."""
    longest: Mapping[str, int] = field(default_factory=dict)
    """The largest size that the model is made for, by axis."""
    call: Callable[..., Mapping[str, Any]] = lambda model, **arguments: model(**arguments)
    """Computes this graph's outputs with the PyTorch model."""
    least: Mapping[str, int] = field(default_factory=dict)
    """The smallest size that the model accepts, by axis."""
    draw: Callable[[Case], dict[str, np.ndarray]] | None = None
    """Builds dummy inputs, for a graph whose inputs' roles do not say how."""
    is_guessed: bool = False
    """Whether its dynamic axes were found by probing, so that the model itself may refuse some sizes."""
    most_rows: int = LARGEST_TRIED[BATCH]
    """The largest batch that is quick enough to try."""
    large_checks: tuple[Case, ...] = ()
    """Test cases that run last. An assumption that only these break still gets a case of its own, at its boundary."""
    prefill_ignores_state: bool = False
    """Whether PyTorch starts a pass of several tokens from an empty recurrent state, whatever it is given. Only such
    passes can be verified then. Parity covers the others, against one pass over the whole text."""
    reads_sizes_from_values: bool = False
    """Whether the model takes sizes from the values of an input, such as an image's grid. The trace then follows the
    branches that the dummy inputs take, and only the test cases show whether others exist."""

    def fits(self, case: Case) -> bool:
        """Check that the model accepts these sizes."""
        is_enough = all(case.size(axis) >= size for axis, size in self.least.items())
        return is_enough and all(case.size(axis) <= size for axis, size in self.longest.items())

    def affords(self, case: Case) -> bool:
        """Check that one pass at these sizes is quick enough for every export to run."""
        largest = {**LARGEST_TRIED, BATCH: self.most_rows}
        return all(
            size <= max(largest.get(axis, largest[LENGTH]), 2 * self.traced.sizes.get(axis, 0))
            for axis, size in case.sizes.items()
        )

    def with_layers(self, layers: Collection[int]) -> PartPlan:
        """Return the plan for only the blocks `layers`. Those between them keep their inputs, to fill the cache."""
        inputs = (each for each in self.inputs if not each.port or (each.port.layer or 0) <= max(layers))
        outputs = (each for each in self.outputs if not each.port or each.port.layer in (None, *layers))
        return replace(self, inputs=tuple(inputs), outputs=tuple(outputs))


@dataclass(frozen=True, repr=False)
class Plan(Displayable):
    """The graphs that an export will trace, and the spec that describes the model to the runtime."""

    parts: tuple[PartPlan, ...]
    spec: ModelSpec
    notes: tuple[str, ...] = ()
    assemble: Callable[[Bundle], Bundle] = lambda bundle: bundle
    """Turns the traced graphs into those that the user gets, for example by merging two."""
    whole: PartPlan | None = None
    """The model as one pass, against which the chain of its graphs is verified."""
    fallback: Plan | None = None
    """A plan with fewer dynamic axes, for when this one fails. Its last note says what it gives up."""


def build_inputs(part: PartPlan, case: Case) -> dict[str, np.ndarray]:
    """Build dummy inputs for a graph at the sizes of `case`. They are the same on every call."""
    if part.draw:
        return part.draw(case)
    random = np.random.default_rng(list(case.sizes.values()))

    def build_array(each: PortPlan) -> np.ndarray:
        shape = [case.size(dim) for dim in each.shape or ()]
        if each.vocab_size:
            return random.integers(0, each.vocab_size, shape, np.int64)
        match each.role:
            case Role.PAST if PAST not in (each.shape or ()):
                return np.zeros(shape, np.float32)
            case Role.MASK:
                return _build_case_mask(part, case, TOTAL)
            case Role.ENCODER_MASK:
                return _build_case_mask(part, case, SOURCE_LENGTH)
            case Role.POSITION_AXES:
                counted = compute_position_ids(_build_case_mask(part, case, TOTAL))[:, -case.size(LENGTH) :]
                return random.integers(0, counted + 1, shape, np.int64)
            case Role.TOKEN_TYPES:
                return random.integers(0, 2, shape, np.int64) * _build_case_mask(part, case, TOTAL)
            case Role.POSITIONS:
                return np.ascontiguousarray(
                    compute_position_ids(_build_case_mask(part, case, TOTAL))[:, -case.size(LENGTH) :]
                )
        return draw_random_features(shape, random)

    return {each.name: build_array(each) for each in part.inputs}


def drop_padding(array: np.ndarray, output: PortPlan, part: PartPlan, case: Case) -> np.ndarray:
    """Drop the padded positions of an output, whose values mean nothing and differ between attention kernels."""
    for index, axis in output.dynamic_axes.items():
        if axis != BATCH and output.port and output.role != Role.MEDIA_FEATURES:
            return np.moveaxis(array, index, 1)[_build_case_mask(part, case, axis)[:, -case.size(axis) :] == 1]
    return array


def _build_case_mask(part: PartPlan, case: Case, axis: str) -> np.ndarray:
    """Build an attention mask. If padded, its first row is full and its last has one token.

    An encoder's input is always padded on the right.
    """
    is_encoder = axis == SOURCE_LENGTH
    role = Role.ENCODER_MASK if is_encoder else Role.MASK
    total = case.size(SOURCE_LENGTH if is_encoder else TOTAL)
    is_padded = case.padded and any(each.role == role for each in part.inputs)
    side: Padding = "right" if is_encoder or case.pads_right else "left"
    # PyTorch refuses the reversed stride that NumPy may leave on an axis of size 1.
    return build_mask(case.size(BATCH), total, side if is_padded else "none").copy()
