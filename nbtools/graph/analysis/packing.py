"""The marks that `remove_padding` and `pooled_token_only` leave, by which other code finds the tokens left out."""

from __future__ import annotations

from enum import StrEnum

import onnx_ir as ir

from nbtools.graph.values import dims_of

REAL_TOKENS = "real_tokens"
"""The name of the axis along which the real tokens of all rows lie one after the other."""

_KEY = "nbtools.packing"


class Mark(StrEnum):
    """What a node does for the packing. Those for heads also swap the axes of the heads and the sequence."""

    POSITIONS = "positions"
    """It gives each packed token's position in the flattened batch, as (1, real tokens)."""
    PACK = "pack"
    PACK_HEADS = "pack_heads"
    UNPACK = "unpack"
    UNPACK_HEADS = "unpack_heads"
    BIAS = "bias"
    """It changes an attention's bias, its second input, at the keys that were not computed."""
    POOL = "pool"
    """It picks the pooled token early, as (batch, 1, ...)."""


def set_mark(value: ir.Value, mark: Mark) -> ir.Value:
    """Mark the node that computes `value`, and return `value`."""
    node = value.producer()
    assert node is not None
    node.metadata_props[_KEY] = mark.value
    return value


def find_marked(graph: ir.Graph, mark: Mark) -> list[ir.Node]:
    return [node for node in graph if node.metadata_props.get(_KEY) == mark]


def find_positions(graph: ir.Graph) -> ir.Value | None:
    """Find the positions of the packed tokens. There are none in a graph that computes its padding."""
    return next((node.outputs[0] for node in find_marked(graph, Mark.POSITIONS)), None)


def find_mask(graph: ir.Graph) -> ir.Value | None:
    """Find the attention mask by which the tokens are packed, if they are. First inputs lead back to it."""
    value = find_positions(graph)
    while value is not None and (node := value.producer()):
        value = next(iter(node.inputs), None)
    return value if value is not None and len(dims_of(value) or []) == 2 else None


def count_packed_axes(value: ir.Value) -> int:
    """Count the axes that hold packed tokens: 2 for (1, real tokens, ...), 1 for (real tokens, ...), or else 0."""
    dims = dims_of(value) or [None]
    return 2 if dims[:2] == [1, REAL_TOKENS] else 1 if dims[0] in (REAL_TOKENS, f"1*{REAL_TOKENS}") else 0
