"""The copy of a graph on which a surgery works."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.inputs import cast_safely
from nbtools.graph.provenance import MODULE, home_of, module_of
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.tidy import inherit
from nbtools.graph.values import name_of

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Skip:
    """A place that a surgery looked at and left alone."""

    part: str
    module: str
    reason: str
    is_place: bool = True
    """False if it speaks of the whole graph."""

    def __str__(self) -> str:
        return f"{self.module or self.part}: {self.reason}"


class Draft:
    """Edit `graph` freely with `onnx_ir`, or through the methods here. Dead nodes, order and names are seen to after.

    The weights are shared with the history, so replace a tensor and never write into one.
    """

    def __init__(self, bundle: Bundle, part: str) -> None:
        self.bundle = bundle
        """The whole model before this surgery, to be read only."""
        self.part = part
        self.model = snapshot(bundle[part])
        self.graph = self.model.graph
        self.ports = dict(bundle.ports.get(part, {}))
        self.skipped: list[Skip] = []
        self.matched = 0
        self._unnamed: dict[ir.Value, str | None] = {}
        self._taken = {value.name for value in values_of(self.model)} | {node.name for node in self.graph.all_nodes()}

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """The nodes of these types, or all, in subgraphs too. It is safe to edit the graph meanwhile."""
        if not all(isinstance(each, str) for each in op_types):
            raise Error(f'nodes() takes operator types one by one, as in nodes("Add", "Mul"), not {op_types!r:.80}.')
        for node in list(self.graph.all_nodes()):
            if node.graph is not None and (not op_types or node.op_type in op_types):
                progress.report(module_of(node))
                yield node

    def port(self, role: Role | str) -> ir.Value | None:
        """The input or output that has `role`, such as `"logits"`."""
        if role not in list(Role):
            raise unknown_name_error("role", role, map(str, Role))
        names = {name for name, port in self.ports.items() if port.role == role}
        return next((value for value in (*self.graph.inputs, *self.graph.outputs) if value.name in names), None)

    def weight(self, name: str) -> np.ndarray:
        """An initializer's array, read-only. A `Linear` weight is stored transposed, as `MatMul` reads it."""
        tensor = self.graph.initializers[name].const_value if name in self.graph.initializers else None
        if tensor is None:
            raise unknown_name_error("weight", name, self.graph.initializers)
        array = tensor.numpy().view()
        array.flags.writeable = False
        return array

    def set_weight(self, name: str, array: Any) -> None:
        """Replace an initializer's array with a copy of `array`, in the type that it had."""
        own = cast_safely(name, array, self.weight(name).dtype).copy()
        own.flags.writeable = False
        value = self.graph.initializers[name]
        value.const_value, value.shape = ir.Tensor(own, name=name), ir.Shape(own.shape)
        self.matched += 1

    def constant(self, name: str, array: Any) -> ir.Value:
        """A new initializer of the main graph. An array is copied, and an `onnx_ir` tensor shared."""
        tensor = copy.copy(array) if isinstance(array, ir.Tensor) else ir.Tensor(np.array(array))
        tensor.name = self._fresh(name)
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        *,
        beside: ir.Node,
        domain: str = "",
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """A new node in the graph and module of `beside`."""
        name = self._fresh(f"{module_of(beside)}/{op_type}")
        results = [ir.Value(name=self._fresh(f"{name}_output")) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)
        self._unnamed.update((result, result.name) for result in results)
        inherit(node, beside)
        (beside.graph or self.graph).insert_after(beside, node)
        self.model.opset_imports.setdefault(domain, 1)
        return node

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new` stand wherever `old` did. The result of an added node also takes over its name and module."""
        new.type, new.shape = new.type or old.type, old.shape if new.shape is None else new.shape
        is_heir = self._unnamed.pop(new, "") == new.name and old.producer() is not None
        if is_heir and home_of(old) != home_of(new):
            new.metadata_props[MODULE] = home_of(old)
        if is_heir or old.is_graph_output():
            new.name, old.name = old.name, self._fresh(name_of(old))
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def done(self) -> None:
        """Count one place as rewritten, for the "n of m" of the step."""
        self.matched += 1

    def skip(self, node: ir.Node | None, reason: str) -> None:
        """Say why `node`, or the whole graph, was left alone."""
        self.skipped.append(Skip(self.part, "" if node is None else module_of(node), reason, node is not None))

    def _fresh(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        fresh = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(fresh)
        return fresh
