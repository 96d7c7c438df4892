"""What goes into a module's nodes, and what comes out of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from nbtools.graph.provenance import home_of, is_inside, module_of, step_of
from nbtools.graph.values import constant_of
from nbtools.graph.weights import bodies_of


def modules_of(graph: ir.Graph) -> set[str]:
    """Every module that computes something in `graph`, and those around it."""
    nodes = list(graph.all_nodes())
    paths = {*map(module_of, nodes), *(home_of(value) for node in nodes for value in node.outputs)}
    return {".".join(path.split(".")[:depth]) for path in paths if path for depth in range(1, path.count(".") + 2)}


def size_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that follow from shapes and constants alone, and are integers."""
    sizes: set[ir.Value] = set()
    for node in graph:
        given = [value for value in node.inputs if value and constant_of(value) is None]
        if node.op_type in ("Shape", "Size") or (given and sizes.issuperset(given)):
            sizes.update(value for value in node.outputs if value.dtype is None or value.dtype.is_integer())
    return sizes


def results_of(graph: ir.Graph, module: str) -> list[ir.Value]:
    """What `module` hands on, in the graph's order.

    The export computes equal things once, so later blocks also read the first block's sizes and rotary tables. Those
    are not its results, and are known by owing nothing to its weights.
    """
    sizes, weighted, results = size_values(graph), set[ir.Value](), []
    for node in graph:
        is_own = is_inside(module_of(node), module)
        for value in (value for value in node.outputs if value.name and value not in sizes):
            if not is_own and not is_inside(home_of(value), module):
                continue
            if not is_own or any(each in weighted or _is_weight(each) for each in read_by(node)):
                weighted.add(value)
            if value.is_graph_output() or any(_reads_outside(user, module) for user in value.consumers()):
                results.append(value)
    return [value for value in results if value in weighted] or results


def read_by(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its subgraphs take from the graph around them."""
    yield from (value for value in node.inputs if value)
    for inner in bodies_of(node):
        yield from (value for each in inner for value in read_by(each) if value.graph is not inner)


def needs_of(results: Iterable[ir.Value], module: str) -> list[ir.Value]:
    """The values from outside `module` that `results` are computed from."""
    reached, needs = list(results), []
    seen = set(reached)
    for value in reached:
        maker = value.producer()
        if maker and (is_inside(module_of(maker), module) or _only_prepares(maker)):
            new = [each for each in dict.fromkeys(read_by(maker)) if each not in seen]
            reached += new
            seen.update(new)
        elif constant_of(value) is None:
            needs.append(value)
    return needs


def _only_prepares(node: ir.Node) -> bool:
    """It works on constants alone, or is a reshape that a fusion shares between layers."""
    if node.op_type == "Reshape" and step_of(node) and constant_of(node.inputs[1]) is not None:
        return True
    return node.op_type != "Shape" and all(map(_is_fixed, read_by(node))) and not node.op_type.startswith("Random")


def _is_fixed(value: ir.Value) -> bool:
    maker = value.producer()
    if maker is None or maker.op_type not in ("Transpose", "Cast", "DequantizeLinear", "Identity"):
        return constant_of(value) is not None
    return all(map(_is_fixed, read_by(maker)))


def _is_weight(value: ir.Value) -> bool:
    tensor = constant_of(value)
    return tensor is not None and tensor.size > 1 and tensor.dtype not in (ir.DataType.INT64, ir.DataType.INT32)


def _reads_outside(user: ir.Node, module: str) -> bool:
    return user.op_type not in ("Shape", "Size") and not is_inside(module_of(user), module)
