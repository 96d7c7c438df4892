"""A batch of sequences on its way through a decoder."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import DECODER
from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.engine import Engine

Slot = tuple[int, str]


class Decoding:
    """Feeds tokens to the decoder and keeps what it has seen: the keys and values, or the tokens if it has no cache."""

    def __init__(self, engine: Engine) -> None:
        self._runner = engine.runner(DECODER)
        self._ports = engine.bundle.ports[DECODER]
        self._inputs = [value for value in self._runner.model.graph.inputs if value.name in self._ports]
        self._is_cached = bool(engine.bundle.named(DECODER, Role.PAST))
        self._earlier: dict[Role, np.ndarray] = {}
        self.cache: dict[Slot, np.ndarray] = {}
        self.length = 0
        self.outputs: dict[str, np.ndarray] = {}
        """Those outputs of the latest step that have no role, such as one that a surgery exposed."""

    def step(self, tokens: np.ndarray, mask: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The logits for `tokens`, or for the last of them if the graph gives no more. `mask` covers the past too."""
        given = {Role.TOKENS: tokens, Role.POSITIONS: positions}
        if not self._is_cached:
            given = self._earlier = {
                role: np.concatenate([self._earlier.get(role, new[:, :0]), new], axis=1) for role, new in given.items()
            }
        given = {**given, Role.MASK: mask}
        results = self._runner.run({name_of(value): self._feed(value, given) for value in self._inputs})
        self.length += tokens.shape[1]
        self.outputs = {name: array for name, array in results.items() if name not in self._ports}
        by_port = {self._ports[name]: array for name, array in results.items() if name in self._ports}
        self.cache = {port.slot: array for port, array in by_port.items() if port.role == Role.PRESENT}
        logits = next(array for port, array in by_port.items() if port.role in (Role.LOGITS, Role.LAST_LOGITS))
        return logits[:, -tokens.shape[1] :]

    def reorder(self, rows: np.ndarray) -> None:
        """Continue each row from the one named for it, as beam search asks."""
        self.cache = {slot: array[rows] for slot, array in self.cache.items()}
        self._earlier = {role: array[rows] for role, array in self._earlier.items()}

    def _feed(self, value: ir.Value, given: dict[Role, np.ndarray]) -> np.ndarray:
        port = self._ports[name_of(value)]
        dtype = value.dtype.numpy() if value.dtype else None
        if port.role != Role.PAST:
            return np.ascontiguousarray(given[port.role], dtype)
        if port.slot in self.cache:
            return np.ascontiguousarray(self.cache[port.slot], dtype)
        per_row = [dim if isinstance(dim, int) else 0 for dim in (dims_of(value) or [])[1:]]
        return np.zeros((len(given[Role.TOKENS]), *per_row), dtype)
