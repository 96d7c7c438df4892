"""KV cache buffers that are allocated once, and that the graphs write in place through IO binding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base.errors import explain_errors
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.state import StateKind
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.caches.cache import Moves
from nbtools.runtime.engine import Engine
from nbtools.runtime.role_runner import ArraysByPort, Feeds, GraphOutputs, RoleRunner, as_past, is_stacked
from nbtools.runtime.runner import Binding

# DecoderMaskedSelfAttention wants each key cut into chunks of this size, with one chunk of all positions together.
_KEY_CHUNK_BYTES = 16
_ALL = slice(None)


class Buffers:
    """One buffer for each of the state inputs `inputs`.

    Buffers of the same shape lie in one block, so that a beam is moved in all layers with a single copy.
    """

    def __init__(self, engine: Engine, inputs: Mapping[Port, ir.Value], rows: int, capacity: int) -> None:
        self.rows = rows
        self.capacity = capacity
        self._engine = engine
        self._inputs = inputs
        self._states = engine.bundle.states
        self._device = engine.runtime_options.device
        self._roles = frozenset(port.role for port in inputs)
        groups: dict[tuple[Any, ...], list[Port]] = {}
        for port in sorted(inputs, key=lambda port: port.slot):
            state, dtype = self._states[port], (inputs[port].dtype or ir.DataType.FLOAT).numpy()
            key = self._compute_shape(port), dtype, state.kind, state.batch_axis, state.sequence_axis
            groups.setdefault(key, []).append(port)
        self._blocks = []
        self._locations: dict[Port, tuple[np.ndarray, int]] = {}
        for (shape, dtype, *_), ports in groups.items():
            with explain_errors(f"A cache of {rows} rows and {capacity} positions does not fit", "Make it smaller."):
                block = np.zeros((len(ports), *shape), dtype)
            self._blocks.append((self._states[ports[0]], block))
            self._locations |= {port: (block, index) for index, port in enumerate(ports)}
        self._bindings: dict[tuple[RoleRunner, int, int | None], Binding] = {}
        self._on_device: list[tuple[np.ndarray, ort.OrtValue]] = []
        self._has_chunked_keys = False

    def run(self, graph: RoleRunner, feeds: Feeds, rows: slice = slice(0, None)) -> GraphOutputs:
        """Run `graph` with its state inputs and outputs bound to `rows` of the buffers."""
        key = graph, rows.start, rows.stop
        if key not in self._bindings:
            self._bindings[key] = self._bind(graph, rows)
        return graph.run(feeds, self._bindings[key], self._roles)

    def read(self, rows: int, length: int) -> ArraysByPort:
        """Return views of the first `rows` and `length` positions of the self-attention cache."""
        self._sync_to_host()
        return {
            port: block[index][self._states[port].index(slice(rows), slice(length))]
            for port, (block, index) in self._locations.items()
            if port.role == Role.PAST
        }

    def write(self, arrays: ArraysByPort, first_row: int = 0) -> None:
        """Copy `arrays` to the first positions of the rows from `first_row` on."""
        self._sync_to_host()
        for port, array in arrays.items():
            state, (block, index) = self._states[port], self._locations[port]
            rows = slice(first_row, first_row + array.shape[state.batch_axis])
            block[index][state.index(rows, slice(state.measure_length(array)))] = array

    def move(self, moves: Moves) -> None:
        """Reorder the self-attention cache. All beams of a prompt share their cross-attention cache."""
        self._sync_to_host()
        for state, block in self._blocks:
            if state.kind != StateKind.CROSS:
                moves.apply(block, state)

    def copy(
        self, rows: int, capacity: int, length: int, targets: slice = _ALL, sources: slice | np.ndarray = _ALL
    ) -> Buffers:
        """Allocate new buffers, whose rows `targets` hold the first `length` positions of the rows `sources`."""
        self._sync_to_host()
        other = Buffers(self._engine, self._inputs, rows, capacity)
        for (state, old), (_, new) in zip(self._blocks, other._blocks, strict=True):
            filled = _ALL if state.kind == StateKind.CROSS else slice(length)
            new[:, *state.index(targets, filled)] = old[:, *state.index(sources, filled)]
        return other

    def _compute_shape(self, port: Port) -> tuple[Any, ...]:
        state, shape = self._states[port], dims_of(self._inputs[port]) or []
        shape[state.batch_axis] = self.rows
        if state.kind != StateKind.CROSS and state.sequence_axis is not None:
            shape[state.sequence_axis] = self.capacity
        return tuple(shape)

    def _bind(self, graph: RoleRunner, rows: slice) -> Binding:
        self._sync_to_host()
        names = map(name_of, (*graph.graph.inputs, *graph.graph.outputs))
        ports = {name: as_past(graph.ports[name]) for name in names if name in graph.ports}
        ports = {name: port for name, port in ports.items() if port.role in self._roles}
        if any(map(is_stacked, ports.values())):
            self._arrange_keys(is_chunked=True)
        values = {port: self._to_ort_value(self._view(port, rows)) for port in set(ports.values())}
        return graph.bind({name: values[port] for name, port in ports.items()})

    def _view(self, port: Port, rows: slice) -> np.ndarray:
        if is_stacked(port):
            # A layer's values follow its keys in the block, so both together need no copy.
            block, index = self._locations[Port(port.role, port.layer, "key")]
            return block[index : index + 2]
        block, index = self._locations[port]
        view: np.ndarray = block[index][self._states[port].index(rows)]
        return view

    def _to_ort_value(self, view: np.ndarray) -> ort.OrtValue:
        """On the CPU the value shares the array's memory. On a device it is a copy, until `_sync_to_host`."""
        value = ort.OrtValue.ortvalue_from_numpy(view, self._device)
        if self._device != "cpu":
            self._on_device.append((view, value))
        return value

    def _sync_to_host(self) -> None:
        """Bring the arrays up to date and into their usual order, so that NumPy can read or write them."""
        if self._on_device or self._has_chunked_keys:
            for view, value in self._on_device:
                view[...] = value.numpy()
            self._on_device = []
            self._bindings = {}
            if self._has_chunked_keys:
                self._arrange_keys(is_chunked=False)

    def _arrange_keys(self, is_chunked: bool) -> None:
        for keys in (block[index] for port, (block, index) in self._locations.items() if port.entry == "key"):
            chunk = _KEY_CHUNK_BYTES // keys.itemsize
            axes = (self.capacity, -1) if is_chunked else (-1, self.capacity)
            keys[...] = keys.reshape(*keys.shape[:2], *axes, chunk).swapaxes(2, 3).reshape(keys.shape)
        self._has_chunked_keys = is_chunked
        self._bindings = {}
