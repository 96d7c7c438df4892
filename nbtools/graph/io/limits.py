"""Limits on the graphs that are opened. Beyond them, walking or running a graph would exhaust memory or never end."""

from __future__ import annotations

import re

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.snapshot import values_of
from nbtools.graph.values import dims_of
from nbtools.graph.weights import bodies_of

MAX_NODES = 500_000
# Protobuf's own parser gives up just beyond this.
MAX_NESTING = 30
_MAX_POWERS = 3
_SMALL_POWER = re.compile(r"\*\*\s*\d(?!\d|\s*\*\*)")


def build_node_limit_error(origin: str) -> Error:
    return Error(
        f"{origin} has more than {MAX_NODES:,} nodes, which is the limit. "
        "Export its loops as Loop nodes instead of unrolling them, or split the model."
    )


def build_nesting_error(origin: str) -> Error:
    return Error(
        f"{origin} nests subgraphs and functions more than {MAX_NESTING} deep, which is the limit, "
        "or has a function that calls itself. Export it with less nesting."
    )


def check_size(model: ir.Model, origin: str) -> None:
    """Raise if the model has too many nodes or nests too deep. A function counts at each call, as it is inlined."""
    measured: dict[ir.Graph, tuple[int, int]] = {}

    def measure(graph: ir.Graph, level: int) -> tuple[int, int]:
        """Count the nodes in `graph` and its inner graphs, and the levels of nesting below it."""
        if graph not in measured and level <= MAX_NESTING:
            inner = [measure(body, level + 1) for node in graph for body in _list_entered_graphs(node, model)]
            measured[graph] = len(graph) + sum(n for n, _ in inner), max((1 + below for _, below in inner), default=0)
        if graph not in measured or level + measured[graph][1] > MAX_NESTING:
            raise build_nesting_error(origin)
        if measured[graph][0] > MAX_NODES:
            raise build_node_limit_error(origin)
        return measured[graph]

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        measure(root, 0)


def _list_entered_graphs(node: ir.Node, model: ir.Model) -> list[ir.Graph]:
    function = model.functions.get(node.op_identifier())
    return bodies_of(node) if function is None else [*bodies_of(node), function.graph]


def check_axes(model: ir.Model, origin: str) -> None:
    """Raise if any axis is named by a formula that is too costly to evaluate."""
    for size in {size for value in values_of(model) for size in dims_of(value) or ()}:
        check_formula(size, origin)


def check_formula(size: int | str | None, origin: str) -> None:
    """Raise if an axis's formula has large powers. It is never executed, but even parsing `9**9**9` would hang."""
    if isinstance(size, str) and not size.count("**") == len(_SMALL_POWER.findall(size)) <= _MAX_POWERS:
        raise Error(f"{origin} has the axis {size!r:.80}, whose powers are too large to evaluate. Rename that axis.")
