"""Symbolic shape inference that never guesses.

ONNX infers each node. It cannot calculate with named sizes, though, and so loses them at the first `Reshape` with a
-1; the rules beside this file do that. ONNX Runtime's own tool takes the standard `Attention` for its namesake, and
gets past two names that meet in a broadcast only by assuming that they are equal.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import sympy

from nbtools.base import progress
from nbtools.graph.analysis.shape_rules import LIKE_FIRST_INPUT, RULES, Sizes
from nbtools.graph.analysis.shape_tensors import LONGEST, as_extents, evaluate, numbers_in
from nbtools.graph.provenance import module_of
from nbtools.graph.values import constant_of, dims_of, is_open, name_of
from nbtools.graph.weights import bodies_of

_LONGEST_NAME = 80


class Inference:
    """Fills in the types and shapes that `model` lacks. Its inputs, and the sizes that it names, stay as they are."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._sizes: dict[ir.Value, Sizes] = {}
        self._expressions: dict[str, Any] = {}
        values = [value for graph in model.graphs() for node in graph for value in node.outputs]
        self._taken = {size for value in (*model.graph.inputs, *values) for size in dims_of(value) or []}
        self.extents: dict[ir.Value, np.ndarray] = {}
        """What the small integer tensors hold."""
        self.improved: list[ir.Value] = []
        self._visit(model.graph)

    def sizes(self, value: ir.Value | None) -> Sizes | None:
        if value is not None and value not in self._sizes:
            tensor = constant_of(value)
            dims = dims_of(value) if tensor is None else list(tensor.shape.numpy())
            if dims is None:
                return None
            self._sizes[value] = [self._fresh() if is_open(size) else self._expression(size) for size in dims]
        return None if value is None else self._sizes[value]

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            progress.report(module_of(node))
            for body in bodies_of(node):
                self._visit(body)
            known = [self._contents(value) for value in node.inputs]
            for value, found in zip(node.outputs, self._infer(node, known), strict=True):
                if value.name:
                    self._record(value, *found)
            if (extents := self._evaluate(node, known)) is not None and extents.size <= LONGEST:
                self.extents[node.outputs[0]] = extents

    def _contents(self, value: ir.Value | None) -> np.ndarray | None:
        tensor = constant_of(value)
        if tensor is not None and tensor.size <= LONGEST and tensor.dtype.is_integer():
            return as_extents(tensor.numpy())
        return None if value is None else self.extents.get(value)

    def _evaluate(self, node: ir.Node, known: list[np.ndarray | None]) -> np.ndarray | None:
        if node.op_type == "Shape" and (sizes := self.sizes(node.inputs[0])) is not None:
            return as_extents(sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end", len(sizes))])
        return evaluate(node, known)

    def _infer(self, node: ir.Node, known: list[np.ndarray | None]) -> list[tuple[Any, Sizes | None]]:
        shapes = [self.sizes(value) for value in node.inputs]
        found = self._from_branches(node) if node.op_type == "If" else self._ask_onnx(node, known)
        first_type = node.inputs[0].type if node.inputs and node.inputs[0] else None
        for index in LIKE_FIRST_INPUT.get(node.op_type, ()):
            if index < len(found):
                found[index] = first_type, shapes[0]
        if rule := RULES.get(node.op_type):
            with suppress(TypeError, ValueError, IndexError, KeyError, AttributeError):
                kind, theirs = found[0]
                ours = rule(node, shapes, known)
                pairs = zip(ours, theirs or [None] * len(ours), strict=True)
                merged = [
                    other if size is None or (other is not None and other.is_Integer) else size for size, other in pairs
                ]
                found[0] = kind or (first_type if node.domain else None), merged
        return found

    def _from_branches(self, node: ir.Node) -> list[tuple[Any, Sizes | None]]:
        found: list[tuple[Any, Sizes | None]] = []
        for one, other in zip(*(each.as_graph().outputs for each in node.attributes.values()), strict=True):
            left, right = self.sizes(one), self.sizes(other)
            if left is None or right is None or len(left) != len(right):
                found.append((one.type, None))
            else:
                found.append((one.type, [a if a == b else None for a, b in zip(left, right, strict=True)]))
        return found

    def _ask_onnx(self, node: ir.Node, known: list[np.ndarray | None]) -> list[tuple[Any, Sizes | None]]:
        inferred: dict[str, onnx.TypeProto] = {}
        # It knows no vendor's operators, and refuses a node whose inputs have no type.
        with suppress(Exception):
            schema = onnx.defs.get_schema(node.op_type, self._model.opset_imports[node.domain], node.domain)
            given = [(value, extents) for value, extents in zip(node.inputs, known, strict=True) if value]
            types = {name_of(value): self._type_proto(value) for value, _ in given}
            data = {name_of(value): proto for value, extents in given if (proto := _data_proto(value, extents))}
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        return [self._from_proto(inferred.get(name_of(value))) for value in node.outputs]

    def _type_proto(self, value: ir.Value) -> onnx.TypeProto:
        tensor, sizes = constant_of(value), self.sizes(value)
        proto = ir.serde.serialize_type(value.type if tensor is None else ir.TensorType(tensor.dtype))  # type: ignore[arg-type]
        if sizes is not None:
            ir.serde.serialize_shape_into(proto, ir.Shape(map(self._spelled, sizes)))
        return proto

    def _from_proto(self, proto: onnx.TypeProto | None) -> tuple[Any, Sizes | None]:
        if proto is None:
            return None, None
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        dims = None if shape is None else [size if isinstance(size, int) else size.value for size in shape]
        sizes = None if dims is None else [None if is_open(size) else self._expression(size) for size in dims]
        return ir.serde.deserialize_type_proto_for_type(proto), sizes

    def _record(self, value: ir.Value, kind: Any, sizes: Sizes | None) -> None:
        before = value.type, dims_of(value)
        value.type, declared = value.type or kind, dims_of(value)
        if sizes is not None and (declared is None or len(declared) == len(sizes)):
            pairs = list(zip(declared or [None] * len(sizes), sizes, strict=True))
            self._sizes[value] = chosen = [self._chosen(name, size) for name, size in pairs]
            if declared is None or not value.is_graph_output():
                value.shape = ir.Shape(
                    name if isinstance(name, str) and not is_open(name) else self._spelled(size)
                    for (name, _), size in zip(pairs, chosen, strict=True)
                )
        if (value.type, dims_of(value)) != before:
            self.improved.append(value)

    def _chosen(self, declared: int | str | None, inferred: Any) -> Any:
        if inferred is not None and len(str(inferred)) > _LONGEST_NAME:
            inferred = None
        if is_open(declared):
            return self._fresh() if inferred is None else inferred
        # Where someone has made a file's inputs dynamic by hand, its inner values still claim the old numbers.
        is_stale = isinstance(declared, int) and inferred is not None and inferred.is_Symbol
        if isinstance(declared, str) and inferred is not None:
            return self._expressions.setdefault(declared, inferred)
        return inferred if is_stale else self._expression(declared)

    def _expression(self, size: int | str | None) -> Any:
        """A name is never parsed: it comes from a file, and may be anything."""
        if isinstance(size, int):
            return sympy.Integer(size)
        return self._expressions.setdefault(str(size), sympy.Symbol(str(size), integer=True, nonnegative=True))

    def _spelled(self, size: Any) -> int | str:
        if size.is_Integer:
            return int(size)
        self._expressions.setdefault(name := str(size), size)
        return name

    def _fresh(self) -> Any:
        """A name of its own lets an unknown size be recognised further on."""
        name = next(name for number in itertools.count(1) if (name := f"size_{number}") not in self._taken)
        self._taken.add(name)
        return self._expression(name)


def _data_proto(value: ir.Value, extents: np.ndarray | None) -> onnx.TensorProto | None:
    tensor, numbers = constant_of(value), numbers_in(extents)
    if tensor is None and extents is not None and numbers is not None and value.dtype:
        tensor = ir.Tensor(np.array(numbers, value.dtype.numpy()).reshape(extents.shape))
    return ir.serde.serialize_tensor(tensor) if tensor is not None and tensor.size <= 64 * LONGEST else None
