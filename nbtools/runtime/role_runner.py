"""One graph of a bundle, fed and read by the roles of its ports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Binding

ArraysByPort = dict[Port, np.ndarray]

TOKENS, MASK, POSITIONS = Port(Role.TOKENS), Port(Role.MASK), Port(Role.POSITIONS)
ENCODER_INPUT, ENCODER_MASK, ENCODED = Port(Role.ENCODER_INPUT), Port(Role.ENCODER_MASK), Port(Role.ENCODED)
LOGITS_TO_KEEP, LARGEST_POSITION = Port(Role.LOGITS_TO_KEEP), Port(Role.LARGEST_POSITION)
LOGITS = (Role.LOGITS, Role.LAST_LOGITS)

# One token for each of more rows is as much work as a prompt.
_MOST_ROWS_IN_A_STEP = 256
_MOST_TOKENS_OF_ONE_ROW = 32


@dataclass
class GraphOutputs:
    ports: ArraysByPort
    others: dict[str, np.ndarray]
    """By name, the outputs that have no role, such as one that a surgery exposed."""

    @property
    def logits(self) -> np.ndarray:
        return next(array for port, array in self.ports.items() if port.role in LOGITS)


class RoleRunner:
    def __init__(self, engine: Engine, part: str) -> None:
        self._engine, self._part = engine, part
        self.graph, self.ports = engine.bundle[part].graph, engine.bundle.ports[part]
        self._inputs = [
            (name_of(value), self.ports[name_of(value)], value.dtype.numpy() if value.dtype else None, value)
            for value in self.graph.inputs
            if value.name in self.ports
        ]
        self._unbound = {frozenset[Role](): self._inputs}
        self._read = list(self.inputs(Role.TOKENS, Role.ENCODER_INPUT))

    def inputs(self, *roles: Role) -> dict[Port, ir.Value]:
        return {port: value for _, port, _, value in self._inputs if port.role in roles}

    def bind(self, fixed: Mapping[str, Any]) -> Binding:
        return self._engine.runner(self._part).bind(fixed)

    def run(
        self, given: ArraysByPort, binding: Binding | None = None, bound: frozenset[Role] = frozenset()
    ) -> GraphOutputs:
        """A cache that is neither `given` nor of a `bound` role is fed empty."""
        if bound not in self._unbound:
            self._unbound[bound] = [each for each in self._inputs if each[1].role not in bound]
        feeds = {}
        for name, port, dtype, value in self._unbound[bound]:
            if (array := given.get(port)) is not None:
                feeds[name] = np.ascontiguousarray(array, dtype)
            elif not value.is_initializer():
                feeds[name] = np.zeros(_empty_shape(value, port, len(given[TOKENS])), dtype)
        is_step = len(self._read) == 1 and _is_brief(given[self._read[0]])
        outputs = self._engine.runner(self._part).run(feeds, binding=binding, is_step=is_step)
        others = {name: array for name, array in outputs.items() if name not in self.ports}
        return GraphOutputs({self.ports[name]: array for name, array in outputs.items() if name in self.ports}, others)


def is_stacked(port: Port) -> bool:
    """Whether a layer's keys and values are one array, with the rows on its second axis."""
    return port.role in (Role.PAST, Role.PRESENT) and port.entry is None


def as_past(port: Port) -> Port:
    return Port(Role.PAST, port.layer, port.entry) if port.role == Role.PRESENT else port


def _is_brief(read: np.ndarray) -> bool:
    """Whether `read` is a few tokens, and no sound or image."""
    if read.dtype.kind != "i":
        return False
    rows, tokens = read.shape
    return bool(rows <= _MOST_ROWS_IN_A_STEP if tokens == 1 else rows == 1 and tokens <= _MOST_TOKENS_OF_ONE_ROW)


def _empty_shape(value: ir.Value, port: Port, rows: int) -> list[int]:
    shape = [dim if isinstance(dim, int) else 0 for dim in dims_of(value) or [0]]
    shape[is_stacked(port)] = rows
    return shape
