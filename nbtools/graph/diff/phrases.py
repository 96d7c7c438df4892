"""The words that the kinds of change share: what a vertex reads, where it is, and how a constant differs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from nbtools.graph.diff.attributes import spell_tensor
from nbtools.graph.diff.vertex import Constant, Slot, Source, Vertex
from nbtools.graph.provenance import common_module
from nbtools.graph.weights import dtype_name, same_bits, type_of


def module_holding(vertices: Sequence[Vertex]) -> str:
    """Nodes with no module do not count: a tool that adds a node seldom says where it belongs."""
    return common_module([vertex.module for vertex in vertices if vertex.module])


def scope_holding(vertices: Sequence[Vertex]) -> str:
    return " > ".join(min(vertices, key=lambda vertex: len(vertex.scope)).scope)


def node_pairs(vertices: Sequence[Vertex]) -> list[tuple[ir.Node, ir.Node]]:
    return [
        (old.node, old.partner.node) for old in dict.fromkeys(vertices) if old.node and old.partner and old.partner.node
    ]


def tally(names: Sequence[str]) -> str:
    """Such as `2 Add, Mul`, in order of first appearance."""
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())


def slot_name(slot: Slot) -> str:
    return f"input {slot}" if isinstance(slot, int) else slot


def spell_operand(operand: Source | Constant | None) -> str:
    if operand is None:
        return "nothing"
    if isinstance(operand, Constant):
        return spell_tensor(operand.tensor)
    return operand.vertex.title + (f" (output {operand.output})" if operand.output else "")


def weight_change(old: ir.TensorProtocol, new: ir.TensorProtocol) -> str:
    if old.shape == new.shape and old.dtype != new.dtype:
        return f"{dtype_name(old.dtype)} -> {dtype_name(new.dtype)}"
    could_be_transposed = old.dtype == new.dtype != ir.DataType.STRING and old.shape.dims == new.shape.dims[::-1]
    if could_be_transposed and same_bits(old.numpy().T, new.numpy()):
        return "transposed"
    if old.shape == new.shape:
        return "changed"
    could_be_reshaped = old.dtype == new.dtype != ir.DataType.STRING and old.size == new.size
    if could_be_reshaped and same_bits(old.numpy().ravel(), new.numpy().ravel()):
        return f"reshaped from {list(old.shape.numpy())} to {list(new.shape.numpy())}"
    return f"{type_of(old)} -> {type_of(new)}"
