"""The state that a decoder carries from one step to the next, and the layout of its cache.

The export declares both, the KV cache surgeries update the declaration, and the manifest saves it. The runtime reads
it, so it has to assume nothing about a state's rank or axes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from nbtools.bundle.roles import Entry, Port, Role


class StateKind(StrEnum):
    """What a state holds."""

    KV = "kv"
    """Self-attention keys and values, one for each position so far."""
    CROSS = "cross"
    """Cross-attention keys and values, computed once from the encoder's output."""
    CONVOLUTION = "convolution"
    """The last few inputs of a causal convolution."""
    RECURRENT = "recurrent"
    """The hidden state of a recurrent or state-space layer."""
    COMPRESSED = "compressed"
    """The keys of a sparse attention's indexer or compressor, each for one token or for a group of tokens."""
    TAIL = "tail"
    """The inputs of the tokens whose group is not complete yet."""


class CacheLayout(StrEnum):
    """How the decoder's graph stores its KV cache. `nbtools.runtime.caches` has one class for each."""

    DYNAMIC = "dynamic"
    """Each step returns the state as new arrays. The KV cache gets longer with each token."""
    SHARED = "shared"
    """Past and present are one buffer, which the graph writes in place."""
    INDIRECT = "indirect"
    """A shared buffer that beam search reads through a table of row indices."""
    STATIC = "static"
    """A fixed number of rows of a fixed length, each at its own position."""


@dataclass(frozen=True)
class StateSpec:
    """One array of a decoder's state. It is tied to a role and not to a name, so renaming an input does not affect it.

    Attributes:
        kind: What the array holds.
        layer: The decoder layer that it belongs to.
        entry: Which of the layer's arrays it is, as in `Port.entry`.
        batch_axis: The axis of the rows, along which beam search repeats and reorders it.
        sequence_axis: The axis with one entry per position. A state with none cannot be rolled back.
    """

    kind: StateKind
    layer: int | None
    entry: Entry | None
    batch_axis: NonNegativeInt
    sequence_axis: NonNegativeInt | None

    @property
    def port(self) -> Port:
        """The port of the decoder's input that takes this state."""
        return Port(Role.CROSS if self.kind == StateKind.CROSS else Role.PAST, self.layer, self.entry)

    def measure_length(self, array: np.ndarray) -> int | None:
        """Return the number of positions in `array`, or `None` if the state has no sequence axis."""
        return None if self.sequence_axis is None else int(array.shape[self.sequence_axis])

    def index(self, rows: Any = slice(None), positions: Any = slice(None)) -> tuple[Any, ...]:
        """Build the NumPy index that selects `rows` and `positions` of the array."""
        by_axis = {self.batch_axis: rows}
        if self.sequence_axis is not None:
            by_axis[self.sequence_axis] = positions
        return tuple(by_axis.get(axis, slice(None)) for axis in range(max(by_axis) + 1))


@dataclass(frozen=True)
class CacheSpec:
    """All of a decoder's state, and how it is stored. A size of `None` is not fixed in the graphs.

    Attributes:
        states: One for each array that a decoder graph takes.
        layout: How the KV cache is stored.
        slots: The number of rows of a static cache.
        max_length: The number of positions in each buffer.
        encoder_max_length: The length to which a static cache pads the encoder input.
    """

    states: tuple[StateSpec, ...] = ()
    layout: CacheLayout = CacheLayout.DYNAMIC
    slots: PositiveInt | None = None
    max_length: PositiveInt | None = None
    encoder_max_length: PositiveInt | None = None

    @property
    def is_attention_only(self) -> bool:
        """Whether every state is the keys or values of an attention."""
        return all(state.kind in (StateKind.KV, StateKind.CROSS) for state in self.states)

    def for_ports(self, ports: Mapping[str, Mapping[str, Port]]) -> CacheSpec:
        """Return this declaration with exactly one state for each state input among a bundle's `ports`.

        A state that is declared already keeps its axes. Any other gets the axes that transformers uses.
        """
        declared = {state.port: state for state in self.states}
        inputs = (port for each in ports.values() for port in each.values() if port.role in (Role.PAST, Role.CROSS))
        states = (declared.get(port) or _declare_state(port) for port in dict.fromkeys(inputs))
        return replace(self, states=tuple(states))


# The kind, batch axis and sequence axis for each `Port.entry_kind`.
_USUAL_STATES: dict[Entry | None, tuple[StateKind, int, int | None]] = {
    "key": (StateKind.KV, 0, 2),  # (batch, heads, positions, head size)
    "value": (StateKind.KV, 0, 2),
    None: (StateKind.KV, 1, 3),  # (2, batch, heads, positions, head size)
    "convolution": (StateKind.CONVOLUTION, 0, None),
    "recurrent": (StateKind.RECURRENT, 0, None),
    "compressed": (StateKind.COMPRESSED, 0, 2),  # (batch, 1, positions, size)
    "tail": (StateKind.TAIL, 0, None),
}


def _declare_state(port: Port) -> StateSpec:
    kind, batch_axis, sequence_axis = _USUAL_STATES[port.entry_kind]
    kind = StateKind.CROSS if port.role == Role.CROSS else kind
    return StateSpec(kind, port.layer, port.entry, batch_axis, sequence_axis)
