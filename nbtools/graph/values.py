"""Accessors and predicates for the values of a graph: their names, shapes, constants and users."""

from __future__ import annotations

import onnx_ir as ir

# Smaller tensors stay inside the graph, because shape inference has to read some of them.
_LARGEST_INLINE_BYTES = 1024
_MOST_SPLIT_SIZES = 65_536

SPARSE = "nbtools.sparse"
"""Marks a tensor that is sparse in the file. Its value is the rank of the indices there."""


def name_of(value: ir.Value) -> str:
    return value.name or ""


def dims_of(value: ir.Value) -> list[int | str | None] | None:
    """Return each axis as its size, its name or `None`. Return `None` if even the rank is unknown."""
    return None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor that `value` always holds, if any. An initializer that a caller can override has none."""
    return None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)


def scalar_of(value: ir.Value | None) -> float | None:
    """Return the number in a constant scalar or one-element vector, and `None` for any other value."""
    tensor = constant_of(value)
    return None if tensor is None or tensor.size != 1 or len(tensor.shape) > 1 else tensor.numpy().item()


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Tell whether a tensor is worth keeping outside the graph's protobuf."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > _LARGEST_INLINE_BYTES


def is_sparse(tensor: ir.TensorProtocol | None) -> bool:
    """Tell whether a tensor is saved in ONNX's sparse form. In memory it is dense."""
    return tensor is not None and SPARSE in tensor.metadata_props


def can_be_external(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Tell whether a large tensor may leave the graph's protobuf.

    Shape inference reads the sizes of a `Split`, however many they are, and cannot read external data. They may reach
    it through other nodes or a function, so every vector that could be such sizes stays.
    """
    if not is_large(tensor) or is_sparse(tensor):
        return False
    if tensor.dtype == ir.DataType.INT32:
        return all(node.op_type != "SplitToSequence" or index != 1 for node, index in value.uses())
    return tensor.dtype != ir.DataType.INT64 or len(tensor.shape) != 1 or tensor.size > _MOST_SPLIT_SIZES


def external_weights(graph: ir.Graph) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    """List the initializers that go to a data file, or to ONNX Runtime as arrays, with their tensors."""
    return [(value, tensor) for value, tensor in large_weights(graph) if can_be_external(value, tensor)]


def large_weights(graph: ir.Graph) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    """List the large initializers, with their tensors."""
    weights = ((value, value.const_value) for value in graph.initializers.values())
    return [(value, tensor) for value, tensor in weights if tensor is not None and is_large(tensor)]


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    """List the inputs that a caller must feed, because no initializer gives them a default."""
    return [value for value in graph.inputs if value.name not in graph.initializers]


def get_only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the node that reads `value`, if nothing else does and it lies in the same graph."""
    users = [use.node for use in value.uses()]
    return users[0] if len(users) == 1 and not value.is_graph_output() and users[0].graph is value.graph else None


def is_unnamed_dim(size: int | str | None) -> bool:
    """Tell whether an axis has neither a size nor a meaningful name. ONNX's inference names those like `unk__7`."""
    if isinstance(size, str):
        # Other tools write "?" or "-1" for every size that they do not know, so two of those need not be equal.
        return size in ("", "?", "-1") or size.startswith("unk__")
    return size is None or size < 0


def is_described(value: ir.Value) -> bool:
    """Tell whether `value` is a constant, or has a type and a size or a meaningful name for every axis."""
    dims = dims_of(value)
    return constant_of(value) is not None or (
        value.type is not None and dims is not None and not any(map(is_unnamed_dim, dims))
    )
