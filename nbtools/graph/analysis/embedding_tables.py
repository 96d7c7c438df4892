"""Find the embedding tables that a graph's inputs index, whose lengths limit the ids that it takes."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nbtools.graph.values import constant_of, name_of, required_inputs

_VALUE_PRESERVING_OPS = ("Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze", "Flatten")


def find_table_sizes(graph: ir.Graph) -> dict[str, int]:
    """Map each input that holds ids to the row count of the smallest table in which they are looked up."""
    sizes = {name_of(value): min(_find_lookups(value), default=0) for value in required_inputs(graph)}
    return {name: size for name, size in sizes.items() if size}


def _find_lookups(ids: ir.Value) -> Iterator[int]:
    """Yield the row count of each constant table that a `Gather` indexes with `ids`."""
    for node, index in ids.uses():
        if node.op_type in _VALUE_PRESERVING_OPS and index == 0:
            yield from _find_lookups(node.outputs[0])
        elif node.op_type == "Gather" and index == 1 and (table := constant_of(node.inputs[0])) is not None:
            yield table.shape.numpy()[node.attributes.get_int("axis", 0)]
