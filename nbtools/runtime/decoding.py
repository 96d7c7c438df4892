"""A batch of sequences on its way through a decoder."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.engine import Engine

Arrays = dict[Port, np.ndarray]

_TOKENS, _POSITIONS = Port(Role.TOKENS), Port(Role.POSITIONS)


def encode(engine: Engine, source: np.ndarray, mask: np.ndarray | None = None) -> Arrays:
    """All that the decoder can need of a source. A monolith has no encoder apart, and takes the source itself."""
    context = {Port(Role.SOURCE): source, **({} if mask is None else {Port(Role.SOURCE_MASK): mask})}
    part = engine.bundle.part_with(Role.SOURCE)
    return context if part == engine.bundle.decoder else {**context, **_run(engine, part, context)[0]}


class Decoding:
    """Feeds tokens to the decoder and keeps what it has seen: the keys and values, or the tokens if it has no cache."""

    def __init__(self, engine: Engine, context: Mapping[Port, np.ndarray] | None = None) -> None:
        self._engine = engine
        self._part = engine.bundle.decoder
        self._is_cached = bool(engine.bundle.named(self._part, Role.PAST))
        self._earlier: Arrays = {}
        self.context: Arrays = dict(context or {})
        """What belongs to the source. A row's beams all share it, so it is never reordered."""
        self.cache: Arrays = {}
        self.length = 0
        self.cross_attentions: list[np.ndarray] = []
        self.outputs: dict[str, np.ndarray] = {}
        """Those outputs of the latest step that have no role, such as one that a surgery exposed."""

    def step(
        self, tokens: np.ndarray, mask: np.ndarray | None = None, positions: np.ndarray | None = None
    ) -> np.ndarray:
        """The logits for `tokens`, or for the last of them if the graph gives no more. `mask` covers the past too."""
        total = self.length + tokens.shape[1]
        positions = np.arange(self.length, total) if positions is None else positions
        given = {_TOKENS: tokens, _POSITIONS: np.broadcast_to(positions, tokens.shape)}
        if not self._is_cached:
            given = self._earlier = {
                port: np.concatenate([self._earlier.get(port, new[:, :0]), new], axis=1) for port, new in given.items()
            }
        if mask is not None and not mask.all() and not self._engine.bundle.named(self._part, Role.MASK):
            raise Error("This decoder takes no mask, so its prompts cannot be padded. Export it without layout=.")
        switches = {
            Port(Role.MASK): np.ones((len(tokens), total), np.int64) if mask is None else mask,
            Port(Role.BRANCH): np.array([self.length > 0]),
        }
        results, self.outputs = _run(self._engine, self._part, {**given, **switches, **self.context, **self.cache})
        self.length = total
        self._keep(results)
        logits = next(array for port, array in results.items() if port.role in (Role.LOGITS, Role.LAST_LOGITS))
        return logits[:, -tokens.shape[1] :]

    def reorder(self, rows: np.ndarray) -> None:
        """Continue each row from the one named for it, as beam search asks."""
        self.cache = {port: array[rows] for port, array in self.cache.items()}
        self._earlier = {port: array[rows] for port, array in self._earlier.items()}

    def _keep(self, results: Arrays) -> None:
        self.cross_attentions = []
        for port in sorted(results, key=lambda port: port.slot):
            if port.role == Role.PRESENT:
                self.cache[Port(Role.PAST, port.layer, port.entry)] = results[port]
            elif port.role in (Role.CROSS, Role.ENCODED):
                self.context.setdefault(port, results[port])
            elif port.role == Role.CROSS_ATTENTION:
                self.cross_attentions.append(results[port])


def _run(engine: Engine, part: str, given: Arrays) -> tuple[Arrays, dict[str, np.ndarray]]:
    """The outputs that have a role, and by name those that have none."""
    runner, ports = engine.runner(part), engine.bundle.ports[part]
    inputs = {name_of(value): value for value in runner.model.graph.inputs if value.name in ports}
    results = runner.run({name: _feed(value, ports[name], given) for name, value in inputs.items()})
    others = {name: array for name, array in results.items() if name not in ports}
    return {ports[name]: array for name, array in results.items() if name in ports}, others


def _feed(value: ir.Value, port: Port, given: Arrays) -> np.ndarray:
    dtype = value.dtype.numpy() if value.dtype else None
    if port in given:
        return np.ascontiguousarray(given[port], dtype)
    per_row = [dim if isinstance(dim, int) else 0 for dim in (dims_of(value) or [])[1:]]
    return np.zeros((len(given[_TOKENS]), *per_row), dtype)
