"""What no graph that we open may exceed, since walking or running it would take all memory or never end."""

from __future__ import annotations

import re

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.snapshot import values_of
from nbtools.graph.values import dims_of
from nbtools.graph.weights import bodies_of

MOST_NODES = 500_000
# Protobuf's own parser gives up just beyond this.
MOST_NESTING = 30
_MOST_POWERS = 3
_SMALL_POWER = re.compile(r"\*\*\s*\d(?!\d|\s*\*\*)")


def too_many_nodes(origin: str) -> Error:
    return Error(
        f"{origin} has more than {MOST_NODES:,} nodes, which is the limit. "
        "Export its loops as Loop nodes instead of unrolling them, or split the model."
    )


def too_deep(origin: str) -> Error:
    return Error(
        f"{origin} nests subgraphs and functions more than {MOST_NESTING} deep, which is the limit, "
        "or has a function that calls itself. Export it with less nesting."
    )


def check_size(model: ir.Model, origin: str) -> None:
    """A function counts at each call, as ONNX Runtime inlines it there."""
    measured: dict[ir.Graph, tuple[int, int]] = {}

    def measure(graph: ir.Graph, level: int) -> tuple[int, int]:
        """The nodes in and below `graph`, and the levels below it."""
        if graph not in measured and level <= MOST_NESTING:
            inner = [measure(body, level + 1) for node in graph for body in _entered_by(node, model)]
            measured[graph] = len(graph) + sum(n for n, _ in inner), max((1 + below for _, below in inner), default=0)
        if graph not in measured or level + measured[graph][1] > MOST_NESTING:
            raise too_deep(origin)
        if measured[graph][0] > MOST_NODES:
            raise too_many_nodes(origin)
        return measured[graph]

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        measure(root, 0)


def _entered_by(node: ir.Node, model: ir.Model) -> list[ir.Graph]:
    function = model.functions.get(node.op_identifier())
    return bodies_of(node) if function is None else [*bodies_of(node), function.graph]


def check_axes(model: ir.Model, origin: str) -> None:
    for size in {size for value in values_of(model) for size in dims_of(value) or ()}:
        check_formula(size, origin)


def check_formula(size: int | str | None, origin: str) -> None:
    """An axis may be named by a formula. It is parsed and never executed, but `9**9**9` would still not return."""
    if isinstance(size, str) and not size.count("**") == len(_SMALL_POWER.findall(size)) <= _MOST_POWERS:
        raise Error(f"{origin} has the axis {size!r:.80}, whose powers are too large to work out. Rename that axis.")
