"""Symbolic shape inference that makes no assumptions.

ONNX infers each node. It cannot do arithmetic on named sizes, though, and so loses them at the first `Reshape` with a
-1; `shape_rules` and `shape_tensors` add that. ONNX Runtime's own tool mistakes the standard `Attention` for its
contrib operator, and assumes that two names that meet in a broadcast are equal.
"""

from __future__ import annotations

import itertools
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
import sympy

from nbtools.base import progress
from nbtools.base.errors import summarize_error
from nbtools.graph.analysis.shape_rules import LIKE_FIRST_INPUT, SHAPE_RULES, Sizes
from nbtools.graph.analysis.shape_tensors import MAX_SHAPE_ELEMENTS, evaluate_node, numbers_in, to_expressions
from nbtools.graph.io.protos import insert_map_placeholder, restore_map_type
from nbtools.graph.provenance import module_of
from nbtools.graph.values import constant_of, dims_of, is_unnamed_dim, name_of
from nbtools.graph.weights import bodies_of

_MAX_NAME_LENGTH = 80

_TypeAndShape = tuple[ir.TypeProtocol | None, Sizes | None]


class ShapeInference:
    """Fills in the types and shapes that `model` lacks, in place. Its inputs and its named sizes are kept.

    Attributes:
        extents: The contents of the small integer tensors, as arrays of sympy expressions.
        improved: The values whose type or shape was filled in or corrected.
        errors: For each node whose inputs or attributes ONNX rejects, the reason.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._sizes: dict[ir.Value, Sizes] = {}
        self._expressions: dict[str, sympy.Expr] = {}
        values = [value for graph in model.graphs() for node in graph for value in node.outputs]
        self._taken = {size for value in (*model.graph.inputs, *values) for size in dims_of(value) or []}
        self.extents: dict[ir.Value, np.ndarray] = {}
        self.improved: list[ir.Value] = []
        self.errors: dict[ir.Node, str] = {}
        self._visit(model.graph)

    def sizes(self, value: ir.Value | None) -> Sizes | None:
        """Return the shape of `value` as sympy expressions, or `None` if its rank is unknown."""
        if value is not None and value not in self._sizes:
            tensor = constant_of(value)
            dims = dims_of(value) if tensor is None else list(tensor.shape.numpy())
            if dims is None:
                return None
            self._sizes[value] = [
                self._new_symbol() if is_unnamed_dim(size) else self._to_expression(size) for size in dims
            ]
        return None if value is None else self._sizes[value]

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            progress.report(module_of(node))
            for body in bodies_of(node):
                self._visit(body)
            known = [self._get_contents(value) for value in node.inputs]
            for value, found in zip(node.outputs, self._infer(node, known), strict=True):
                if value.name:
                    self._record(value, *found)
            if (extents := self._evaluate(node, known)) is not None and extents.size <= MAX_SHAPE_ELEMENTS:
                self.extents[node.outputs[0]] = extents

    def _get_contents(self, value: ir.Value | None) -> np.ndarray | None:
        tensor = constant_of(value)
        if tensor is not None and tensor.size <= MAX_SHAPE_ELEMENTS and tensor.dtype.is_integer():
            return to_expressions(tensor.numpy())
        return None if value is None else self.extents.get(value)

    def _evaluate(self, node: ir.Node, known: list[np.ndarray | None]) -> np.ndarray | None:
        if node.op_type == "Shape" and (sizes := self.sizes(node.inputs[0])) is not None:
            return to_expressions(
                sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end", len(sizes))]
            )
        return evaluate_node(node, known)

    def _infer(self, node: ir.Node, known: list[np.ndarray | None]) -> list[_TypeAndShape]:
        shapes = [self.sizes(value) for value in node.inputs]
        found = self._infer_from_branches(node) if node.op_type == "If" else self._infer_with_onnx(node, known)
        first_type = node.inputs[0].type if node.inputs and node.inputs[0] else None
        for index in LIKE_FIRST_INPUT.get(node.op_type, ()):
            if index < len(found):
                found[index] = first_type, shapes[0]
        if rule := SHAPE_RULES.get(node.op_type):
            with suppress(TypeError, ValueError, IndexError, KeyError, AttributeError):
                value_type, theirs = found[0]
                ours = rule(node, shapes, known)
                pairs = zip(ours, theirs or [None] * len(ours), strict=True)
                merged = [
                    other if size is None or (other is not None and other.is_Integer) else size for size, other in pairs
                ]
                found[0] = value_type or (first_type if node.domain else None), merged
        return found

    def _infer_from_branches(self, node: ir.Node) -> list[_TypeAndShape]:
        found: list[_TypeAndShape] = []
        for one, other in zip(*(each.as_graph().outputs for each in node.attributes.values()), strict=True):
            left, right = self.sizes(one), self.sizes(other)
            if left is None or right is None or len(left) != len(right):
                found.append((one.type, None))
            else:
                found.append((one.type, [a if a == b else None for a, b in zip(left, right, strict=True)]))
        return found

    def _infer_with_onnx(self, node: ir.Node, known: list[np.ndarray | None]) -> list[_TypeAndShape]:
        inferred: dict[str, onnx.TypeProto] = {}
        # ONNX knows no contrib operators, and refuses a node whose inputs have no type.
        with suppress(Exception):
            schema = onnx.defs.get_schema(node.op_type, self._model.opset_imports[node.domain], node.domain)
            given = [(value, extents) for value, extents in zip(node.inputs, known, strict=True) if value]
            types = {name_of(value): self._build_type_proto(value) for value, _ in given}
            data = {name_of(value): proto for value, extents in given if (proto := _build_data_proto(value, extents))}
            try:
                inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                # Alone, a branch or a body lacks the outer values that it reads.
                if not bodies_of(node):
                    self.errors[node] = summarize_error(error)
        return [self._read_type_proto(inferred.get(name_of(value))) for value in node.outputs]

    def _build_type_proto(self, value: ir.Value) -> onnx.TypeProto:
        tensor, sizes = constant_of(value), self.sizes(value)
        proto = ir.serde.serialize_type(value.type if tensor is None else ir.TensorType(tensor.dtype))  # type: ignore[arg-type]
        if sizes is not None:
            ir.serde.serialize_shape_into(proto, ir.Shape(map(self._to_dim, sizes)))
        restore_map_type(proto)
        return proto

    def _read_type_proto(self, proto: onnx.TypeProto | None) -> _TypeAndShape:
        if proto is None:
            return None, None
        insert_map_placeholder(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        dims = None if shape is None else [size if isinstance(size, int) else size.value for size in shape]
        sizes = None if dims is None else [None if is_unnamed_dim(size) else self._to_expression(size) for size in dims]
        return ir.serde.deserialize_type_proto_for_type(proto), sizes

    def _record(self, value: ir.Value, value_type: ir.TypeProtocol | None, sizes: Sizes | None) -> None:
        """Merge an inferred type and shape with what `value` declares, and store the result on it."""
        before = value.type, dims_of(value)
        value.type, declared = value.type or value_type, dims_of(value)
        if sizes is not None and (declared is None or len(declared) == len(sizes)):
            pairs = list(zip(declared or [None] * len(sizes), sizes, strict=True))
            self._sizes[value] = chosen = [self._choose_size(name, size) for name, size in pairs]
            # A file cannot hold a shape without a type.
            if value.type is not None and (declared is None or not value.is_graph_output()):
                value.shape = ir.Shape(
                    name if isinstance(name, str) and not is_unnamed_dim(name) else self._to_dim(size)
                    for (name, _), size in zip(pairs, chosen, strict=True)
                )
        if (value.type, dims_of(value)) != before:
            self.improved.append(value)

    def _choose_size(self, declared: int | str | None, inferred: sympy.Expr | None) -> sympy.Expr:
        """Choose between the size that the file declares for an axis and the inferred one."""
        if inferred is not None and len(str(inferred)) > _MAX_NAME_LENGTH:
            inferred = None
        if is_unnamed_dim(declared):
            return self._new_symbol() if inferred is None else inferred
        # Where someone has made a file's inputs dynamic by hand, its inner values still claim the old numbers.
        is_stale = isinstance(declared, int) and inferred is not None and inferred.is_Symbol
        if isinstance(declared, str) and inferred is not None:
            return self._expressions.setdefault(declared, inferred)
        return inferred if is_stale else self._to_expression(declared)

    def _to_expression(self, size: int | str | None) -> sympy.Expr:
        """Turn a size into a sympy integer or symbol. A name is never parsed, as it comes from an untrusted file."""
        if isinstance(size, int):
            return sympy.Integer(size)
        return self._expressions.setdefault(str(size), sympy.Symbol(str(size), integer=True, nonnegative=True))

    def _to_dim(self, size: sympy.Expr) -> int | str:
        if size.is_Integer:
            return int(size)
        self._expressions.setdefault(name := str(size), size)
        return name

    def _new_symbol(self) -> sympy.Expr:
        """Create a symbol for an unknown size, so that later nodes can tell that they have the same one."""
        name = next(name for number in itertools.count(1) if (name := f"size_{number}") not in self._taken)
        self._taken.add(name)
        return self._to_expression(name)


def _build_data_proto(value: ir.Value, extents: np.ndarray | None) -> onnx.TensorProto | None:
    tensor, numbers = constant_of(value), numbers_in(extents)
    if tensor is None and extents is not None and numbers is not None and value.dtype:
        tensor = ir.Tensor(np.array(numbers, value.dtype.numpy()).reshape(extents.shape))
    return ir.serde.serialize_tensor(tensor) if tensor is not None and tensor.size <= 64 * MAX_SHAPE_ELEMENTS else None
