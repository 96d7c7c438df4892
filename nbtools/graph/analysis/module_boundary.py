"""Find a module's boundary in a graph: the values that its nodes read from outside, and those that they return."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from nbtools.graph.provenance import home_of, is_inside, module_of, step_of
from nbtools.graph.values import constant_of
from nbtools.graph.weights import bodies_of


def list_modules(graph: ir.Graph) -> set[str]:
    """Collect the path of every module that computes something in `graph`, and of its ancestors."""
    nodes = list(graph.all_nodes())
    paths = {*map(module_of, nodes), *(home_of(value) for node in nodes for value in node.outputs)}
    return {".".join(path.split(".")[:depth]) for path in paths if path for depth in range(1, path.count(".") + 2)}


def find_shape_values(graph: ir.Graph) -> set[ir.Value]:
    """Find the integer values that are computed from shapes and constants alone."""
    sizes: set[ir.Value] = set()
    for node in graph:
        given = [value for value in node.inputs if value and constant_of(value) is None]
        if node.op_type in ("Shape", "Size") or (given and sizes.issuperset(given)):
            sizes.update(value for value in node.outputs if value.dtype is None or value.dtype.is_integer())
    return sizes


def find_outputs(graph: ir.Graph, module: str) -> list[ir.Value]:
    """Find the values that `module` returns, in the graph's order.

    The export computes equal values once, so later blocks also read the first block's shapes and rotary tables. Those
    are not its outputs, and are recognised by not depending on its weights.
    """
    sizes = find_shape_values(graph)
    weighted: set[ir.Value] = set()
    results = []
    for node in graph:
        is_own = is_inside(module_of(node), module)
        for value in (value for value in node.outputs if value.name and value not in sizes):
            if not is_own and not is_inside(home_of(value), module):
                continue
            if not is_own or any(each in weighted or _is_weight(each) for each in _list_reads(node)):
                weighted.add(value)
            if value.is_graph_output() or any(_reads_outside(user, module) for user in value.consumers()):
                results.append(value)
    return [value for value in results if value in weighted] or results


def _list_reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and the outer values that its subgraphs read."""
    yield from (value for value in node.inputs if value)
    for inner in bodies_of(node):
        yield from (value for each in inner for value in _list_reads(each) if value.graph is not inner)


def find_inputs(results: Iterable[ir.Value], module: str) -> list[ir.Value]:
    """Find the values from outside `module` that `results` are computed from."""
    reached, inputs = list(results), []
    seen = set(reached)
    for value in reached:
        producer = value.producer()
        if producer and (is_inside(module_of(producer), module) or _is_shared_preparation(producer)):
            new = [each for each in dict.fromkeys(_list_reads(producer)) if each not in seen]
            reached += new
            seen.update(new)
        elif constant_of(value) is None:
            inputs.append(value)
    return inputs


def _is_shared_preparation(node: ir.Node) -> bool:
    """Tell whether `node` only transforms constants, or is a reshape that a fusion shares between layers."""
    if node.op_type == "Reshape" and step_of(node) and constant_of(node.inputs[1]) is not None:
        return True
    return (
        node.op_type != "Shape"
        and all(map(_is_derived_constant, _list_reads(node)))
        and not node.op_type.startswith("Random")
    )


def _is_derived_constant(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is None or producer.op_type not in ("Transpose", "Cast", "DequantizeLinear", "Identity"):
        return constant_of(value) is not None
    return all(map(_is_derived_constant, _list_reads(producer)))


def _is_weight(value: ir.Value) -> bool:
    tensor = constant_of(value)
    return tensor is not None and tensor.size > 1 and tensor.dtype not in (ir.DataType.INT64, ir.DataType.INT32)


def _reads_outside(user: ir.Node, module: str) -> bool:
    return user.op_type not in ("Shape", "Size") and not is_inside(module_of(user), module)
