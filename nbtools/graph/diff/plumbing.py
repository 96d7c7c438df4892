"""Shape plumbing: the nodes that compute with the sizes of tensors, and never with their data."""

from __future__ import annotations

from nbtools.graph.diff.vertex import Vertex

_SHAPE_ARITHMETIC = frozenset({
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Concat", "Div", "Equal", "Floor", "Gather", "Greater",
    "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "ReduceProd",
    "Reshape", "Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


def is_plumbing(vertex: Vertex) -> bool:
    """Its sources must have been judged already."""
    if vertex.op in ("Shape", "Size"):
        return True
    if vertex.op == "ConstantOfShape":
        return _makes_a_list_of_sizes(vertex)
    return vertex.op in _SHAPE_ARITHMETIC and _reads_only_sizes(vertex)


def _reads_only_sizes(vertex: Vertex) -> bool:
    return all(source.vertex.is_plumbing for source in vertex.sources.values()) and all(
        constant.tensor.dtype.is_integer() and not constant.is_weight for constant in vertex.constants.values()
    )


def _makes_a_list_of_sizes(vertex: Vertex) -> bool:
    """Exporters build the arguments of `Expand` and `Pad` from a few integers, about one for each axis."""
    fill = vertex.node.attributes.get("value") if vertex.node else None
    if fill is None or fill.is_ref() or not fill.as_tensor().dtype.is_integer():
        return False
    if length := vertex.constants.get(0):
        return length.tensor.size == 1 and length.tensor.numpy().item() <= 16
    return all(above.op == "Shape" and _reads_only_sizes(above) for above, _ in vertex.sources.values())
