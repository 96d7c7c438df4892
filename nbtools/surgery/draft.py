"""The editable copy of a graph that a surgery works on."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from nbtools.base import progress
from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.mapped_arrays import map_array
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.inputs import cast_safely
from nbtools.graph.provenance import MODULE, home_of, module_of
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.values import name_of
from nbtools.surgery.builder import NodeBuilder

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Skip:
    """A candidate that a surgery looked at and left unchanged.

    Attributes:
        part: The name of the graph, such as `"decoder"`.
        module: The path of the PyTorch module. Empty if there is none, or if the whole graph was skipped.
        reason: Why it was left unchanged.
        is_whole_graph: Whether the reason is about the whole graph, and not about one candidate in it.
    """

    part: str
    module: str
    reason: str
    is_whole_graph: bool = False

    def __str__(self) -> str:
        return f"{self.module or self.part}: {self.reason}"


class Draft:
    """A copy of one graph, which a surgery edits in place with `onnx_ir` or through the methods here.

    Afterwards, dead nodes are removed, and the rest are sorted and named. Weights are shared with the session's
    history, so replace a tensor and never write into one.

    Attributes:
        graph: The `onnx_ir.Graph` to edit.
        model: The `onnx_ir.Model` that holds it.
        part: The graph's name in the bundle, such as `"decoder"`.
        opset: The version of the standard ONNX operator set.
        bundle: The whole model before this surgery. Read-only.
    """

    def __init__(self, bundle: Bundle, part: str) -> None:
        self.bundle = bundle
        self.part = part
        self.model = snapshot(bundle[part])
        self.graph = self.model.graph
        self.ports = dict(bundle.ports.get(part, {}))
        self.skipped: list[Skip] = []
        self.matched = 0
        self.may_fail_to_load = False
        self.builder = NodeBuilder(self.graph)
        self.builder.taken.update(value.name for value in values_of(self.model) if value.name is not None)
        self.builder.taken.update(node.name for node in self.graph.all_nodes() if node.name is not None)

    @property
    def opset(self) -> int:
        """The version of the standard ONNX operator set."""
        return self.model.opset_imports.get("", 0)

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Iterate over the nodes, also those in subgraphs. It is safe to edit the graph meanwhile.

        Args:
            *op_types: The operator types to keep, such as `"MatMul"`. By default, all.

        Returns:
            An iterator over the nodes that were there at the start and have not been removed since.
        """
        if not all(isinstance(each, str) for each in op_types):
            raise Error(f'nodes() takes operator types one by one, as in nodes("Add", "Mul"), not {op_types!r:.80}.')
        for node in list(self.graph.all_nodes()):
            if node.graph is not None and (not op_types or node.op_type in op_types):
                progress.report(module_of(node))
                yield node

    def port(self, role: Role | str) -> ir.Value | None:
        """Find an input or output of the graph by its role.

        Args:
            role: What the value is for, such as `"logits"`.

        Returns:
            The first input or output with that role, or `None`.

        Raises:
            nb.Error: If there is no such role.
        """
        if role not in list(Role):
            raise unknown_name_error("role", role, map(str, Role))
        names = {name for name, port in self.ports.items() if port.role == role}
        return next((value for value in (*self.graph.inputs, *self.graph.outputs) if value.name in names), None)

    def weight(self, name: str) -> np.ndarray:
        """Read a weight. That of a `Linear` is stored transposed, as `MatMul` reads it.

        Args:
            name: The initializer's name, such as `"transformer.h.0.mlp.c_fc.weight"`.

        Returns:
            Its array, read-only.

        Raises:
            nb.Error: If the graph has no such initializer.
        """
        tensor = self.graph.initializers[name].const_value if name in self.graph.initializers else None
        if tensor is None:
            raise unknown_name_error("weight", name, self.graph.initializers)
        array = tensor.numpy().view()
        array.flags.writeable = False
        return array

    def set_weight(self, name: str, array: ArrayLike) -> None:
        """Replace a weight, and count that as one match.

        Args:
            name: The initializer's name.
            array: The new values. They are copied, and cast to the weight's type.
        """
        copied = map_array(cast_safely(name, array, self.weight(name).dtype).copy())
        copied.flags.writeable = False
        value = self.graph.initializers[name]
        value.const_value, value.shape = ir.Tensor(copied, name=name), ir.Shape(copied.shape)
        self.matched += 1

    def constant(self, name: str, array: ArrayLike | ir.TensorProtocol) -> ir.Value:
        """Add an initializer to the main graph.

        Args:
            name: Its name, which gets a numeric suffix if it is taken.
            array: Its values. An array is copied, and the storage of an `onnx_ir.Tensor` is shared.

        Returns:
            The initializer, to use as a node's input.
        """
        tensor = copy.copy(array) if isinstance(array, ir.Tensor) else ir.Tensor(np.array(array))
        return self.builder.add_initializer(name, tensor)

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
        """Add a node.

        Args:
            op_type: The operator, such as `"Mul"`.
            inputs: Its input values, with `None` for an optional one that is left out.
            beside: An existing node. The new one gets its graph or subgraph, its module and its source location.
            domain: The operator's domain, such as `"com.microsoft"`. By default, standard ONNX.
            outputs: The number of outputs.
            **attributes: The node's attributes.

        Returns:
            The new node. Nothing reads its outputs until you wire them in, for example with `replace`.
        """
        return self.builder.add_node(op_type, inputs, attributes, domain=domain, outputs=outputs, beside=beside)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Use one value in place of another, in every node and among the graph's outputs.

        Args:
            old: The value to replace.
            new: Its replacement. If it is the output of an added node, it takes over the name and module of `old`.
        """
        new.type = new.type or old.type
        new.shape = old.shape if new.shape is None else new.shape
        inherits_name = self.builder.generated_names.pop(new, "") == new.name and old.producer() is not None
        if inherits_name and home_of(old) != home_of(new):
            new.metadata_props[MODULE] = home_of(old)
        if inherits_name or old.is_graph_output():
            new.name, old.name = old.name, self.builder.fresh(name_of(old))
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def allow_load_failure(self) -> None:
        """Let this step leave a graph that ONNX Runtime cannot load. That is then a note in the step, not an error.

        It is for a custom operator that another runtime provides, or for sizes that clash until a later step. The
        graph still has to pass `onnx.checker`.
        """
        self.may_fail_to_load = True

    def done(self) -> None:
        """Count one match as rewritten, for the step's "rewrote n of m"."""
        self.matched += 1

    def skip(self, node: ir.Node | None, reason: str) -> None:
        """Record that a candidate was left unchanged, for `step.skipped`.

        Args:
            node: The candidate, or `None` for the whole graph.
            reason: Why, as a clause such as `"it has no bias"`.
        """
        module = "" if node is None else module_of(node)
        self.skipped.append(Skip(self.part, module, reason, is_whole_graph=node is None))
