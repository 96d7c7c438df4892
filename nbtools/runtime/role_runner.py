"""Run one graph of a bundle, with its inputs and outputs identified by their roles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Binding

ArraysByPort = dict[Port, np.ndarray]
Feeds = Mapping[Any, np.ndarray]
"""The inputs of one run: each under its `Port`, or under its name if it has no role."""

TOKENS, MASK, POSITIONS = Port(Role.TOKENS), Port(Role.MASK), Port(Role.POSITIONS)
ENCODER_INPUT, ENCODER_MASK, ENCODED = Port(Role.ENCODER_INPUT), Port(Role.ENCODER_MASK), Port(Role.ENCODED)
LOGITS_TO_KEEP, LARGEST_POSITION = Port(Role.LOGITS_TO_KEEP), Port(Role.LARGEST_POSITION)
LOGITS = (Role.LOGITS, Role.LAST_LOGITS)

# One token for each of more rows is as much work as a prefill.
_MAX_ROWS_IN_A_STEP = 256
_MAX_TOKENS_OF_ONE_ROW = 32


@dataclass
class GraphOutputs:
    """The outputs of one run."""

    ports: ArraysByPort
    """Those that have a role."""
    others: dict[str, np.ndarray]
    """By name, those that have none, such as one that a surgery exposed."""

    @property
    def logits(self) -> np.ndarray:
        return next(array for port, array in self.ports.items() if port.role in LOGITS)


class RoleRunner:
    """Maps roles to the names of one graph, and converts each array to the type that the graph takes."""

    def __init__(self, engine: Engine, part: str) -> None:
        self.graph = engine.bundle[part].graph
        self.ports = engine.bundle.ports[part]
        self._engine = engine
        self._part = part
        self._inputs = [
            (name_of(value), self.ports[name_of(value)], value.dtype.numpy() if value.dtype else None, value)
            for value in self.graph.inputs
            if value.name in self.ports
        ]
        self._other_inputs = [name_of(value) for value in self.graph.inputs if value.name not in self.ports]
        self._unbound = {frozenset[Role](): self._inputs}
        self._main_inputs = list(self.inputs(Role.TOKENS, Role.ENCODER_INPUT))

    def inputs(self, *roles: Role) -> dict[Port, ir.Value]:
        """Return the graph's inputs that have one of `roles`."""
        return {port: value for _, port, _, value in self._inputs if port.role in roles}

    def bind(self, fixed: Mapping[str, ort.OrtValue]) -> Binding:
        return self._engine.runner(self._part).bind(fixed)

    def run(
        self,
        given: Feeds,
        binding: Binding | None = None,
        bound: frozenset[Role] = frozenset(),
        new_positions: int = 0,
    ) -> GraphOutputs:
        """Run the graph. A state that is neither `given` nor of a role that `binding` has `bound` starts empty.

        `new_positions` gives the size of the step for a decoder that takes no token ids.
        """
        if bound not in self._unbound:
            self._unbound[bound] = [each for each in self._inputs if each[1].role not in bound]
        feeds = {}
        for name, port, dtype, value in self._unbound[bound]:
            if (array := given.get(port)) is not None:
                feeds[name] = np.ascontiguousarray(array, dtype)
            elif port.role == Role.POSITION_AXES:
                # Until here the batch comes first, so that the caches can pick rows as from any other input.
                feeds[name] = np.ascontiguousarray(np.moveaxis(given[POSITIONS], -1, 0), dtype)
            elif not value.is_initializer():
                feeds[name] = np.zeros(self._initial_shape(value, port, given), dtype)
        for name in self._other_inputs:
            if name in given:
                feeds[name] = np.ascontiguousarray(given[name])
        is_step = self._is_short(given) if self._main_inputs else new_positions == 1
        outputs = self._engine.runner(self._part).run(feeds, binding=binding, is_step=is_step)
        others = {name: array for name, array in outputs.items() if name not in self.ports}
        return GraphOutputs({self.ports[name]: array for name, array in outputs.items() if name in self.ports}, others)

    def _is_short(self, given: Feeds) -> bool:
        """Whether the run is as short as a decode step: a few tokens, and no audio or image."""
        main_input = given[self._main_inputs[0]]
        if len(self._main_inputs) > 1 or (main_input.dtype.kind != "i" and TOKENS not in self._main_inputs):
            return False
        rows, tokens = main_input.shape[:2]
        return bool(rows <= _MAX_ROWS_IN_A_STEP if tokens == 1 else rows == 1 and tokens <= _MAX_TOKENS_OF_ONE_ROW)

    def _initial_shape(self, value: ir.Value, port: Port, given: Feeds) -> list[int]:
        shape = [dim if isinstance(dim, int) else 0 for dim in dims_of(value) or [0]]
        state = self._engine.bundle.states.get(port)
        shape[state.batch_axis if state else 0] = len(given[TOKENS if TOKENS in given else MASK])
        return shape


def is_stacked(port: Port) -> bool:
    """Whether a layer's keys and values are stacked into one array."""
    return port.role in (Role.PAST, Role.PRESENT) and port.entry is None


def as_past(port: Port) -> Port:
    """Return the input that a state's output is fed to in the next step. Any other port is returned as it is."""
    return Port(Role.PAST, port.layer, port.entry) if port.role == Role.PRESENT else port
