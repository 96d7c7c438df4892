"""Cache entries that are allocated once, and that the graphs write in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base.errors import explain_errors
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.role_runner import ArraysByPort, GraphOutputs, RoleRunner, as_past, is_stacked
from nbtools.runtime.runner import Binding

# A stacked cache holds its keys in pieces of this size, each piece for all positions in turn.
_KEY_PIECE_BYTES = 16


@dataclass(frozen=True)
class Moves:
    """For each entry that beam search changes: its row, the row that it comes from, and its position."""

    targets: np.ndarray
    sources: np.ndarray
    columns: np.ndarray

    def make(self, cache: np.ndarray) -> None:
        """`cache` is (layers, rows, heads, positions, head size)."""
        cache[:, self.targets, :, self.columns] = cache[:, self.sources, :, self.columns]


class Buffers:
    """Entries of one shape lie in one block, so that a beam moves in all layers with a single copy."""

    def __init__(self, ports: Mapping[Port, ir.Value], rows: int, capacity: int, device: str) -> None:
        self.rows, self.capacity = rows, capacity
        self._ports, self._device = ports, device
        self._roles = frozenset(port.role for port in ports)
        groups: dict[tuple[Any, ...], list[Port]] = {}
        for port in sorted(ports, key=lambda port: port.slot):
            _, heads, length, size = dims_of(ports[port]) or []
            shape = rows, heads, capacity if port.role == Role.PAST else length, size
            groups.setdefault((port.role, (ports[port].dtype or ir.DataType.FLOAT).numpy(), shape), []).append(port)
        with explain_errors(f"A cache of {rows} rows and {capacity} positions does not fit", "Make it smaller."):
            self._blocks = [(each, np.zeros((len(each), *shape), dtype)) for (_, dtype, shape), each in groups.items()]
        self._places = {port: (block, index) for members, block in self._blocks for index, port in enumerate(members)}
        self._bindings: dict[tuple[RoleRunner, int], Binding] = {}
        self._on_device: list[tuple[np.ndarray, ort.OrtValue]] = []
        self._has_keys_in_pieces = False

    def run(self, stage: RoleRunner, given: ArraysByPort, rows: slice = slice(0, None)) -> GraphOutputs:
        key = stage, rows.start
        if key not in self._bindings:
            self._bindings[key] = self._bind(stage, rows)
        return stage.run(given, self._bindings[key], self._roles)

    def arrays(self) -> ArraysByPort:
        """Each entry as (rows, heads, positions, head size), to be read or written until the next run."""
        self._bring_home()
        return {port: block[index] for port, (block, index) in self._places.items()}

    def move(self, moves: Moves) -> None:
        self._bring_home()
        for members, block in self._blocks:
            if members[0].role == Role.PAST:
                moves.make(block)

    def copied(self, rows: int, capacity: int, filled: int, targets: Any, sources: Any) -> Buffers:
        """New buffers, whose rows `targets` hold the first `filled` positions of the rows `sources`."""
        self._bring_home()
        other = Buffers(self._ports, rows, capacity, self._device)
        for (members, old), (_, new) in zip(self._blocks, other._blocks, strict=True):
            used = slice(filled if members[0].role == Role.PAST else None)
            new[:, targets, :, used] = old[:, sources, :, used]
        return other

    def _bind(self, stage: RoleRunner, rows: slice) -> Binding:
        self._bring_home()
        ends = (*stage.graph.inputs, *stage.graph.outputs)
        named = {name_of(value): as_past(stage.ports[name_of(value)]) for value in ends if value.name in stage.ports}
        named = {name: port for name, port in named.items() if port.role in self._roles}
        if any(map(is_stacked, named.values())):
            self._arrange_keys(in_pieces=True)
        values = {port: self._placed(self._view(port, rows)) for port in set(named.values())}
        return stage.bind({name: values[port] for name, port in named.items()})

    def _view(self, port: Port, rows: slice) -> np.ndarray:
        block, index = self._places[Port(port.role, port.layer, port.entry or "key")]
        return block[index : index + 2] if is_stacked(port) else block[index, rows]

    def _placed(self, view: np.ndarray) -> ort.OrtValue:
        """On the CPU the value is the array itself. On a device it is a copy, until `_bring_home`."""
        value = ort.OrtValue.ortvalue_from_numpy(view, self._device)
        if self._device != "cpu":
            self._on_device.append((view, value))
        return value

    def _bring_home(self) -> None:
        if self._on_device or self._has_keys_in_pieces:
            for view, value in self._on_device:
                view[...] = value.numpy()
            self._on_device, self._bindings = [], {}
            if self._has_keys_in_pieces:
                self._arrange_keys(in_pieces=False)

    def _arrange_keys(self, in_pieces: bool) -> None:
        for keys in (block[index] for port, (block, index) in self._places.items() if port.entry == "key"):
            piece = _KEY_PIECE_BYTES // keys.itemsize
            axes = (self.capacity, -1) if in_pieces else (-1, self.capacity)
            keys[...] = keys.reshape(*keys.shape[:2], *axes, piece).swapaxes(2, 3).reshape(keys.shape)
        self._has_keys_in_pieces, self._bindings = in_pieces, {}
