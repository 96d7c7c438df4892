"""Bring a captured program down to the operators that have a translation, touching only the nodes that need it.

torch does this by running the whole program again on symbolic tensors, twice, which costs more than the capture did.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _detect_fake_mode_from_gm, _is_cia_op, _is_preservable_cia_op
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.onnx._internal.exporter._fx_passes import remove_assertion_nodes

aten = torch.ops.aten


class NeedsRetracing(Exception):
    """The program does something that cannot be settled node by node, such as writing into a view."""


def lowered(program: Any, is_translated: Callable[[Any], bool], decompositions: Mapping[Any, Any]) -> Any:
    """A copy of the `ExportedProgram` with no in-place operator, no dead code, and a translation for every node."""
    if any(isinstance(each, GraphModule) for each in program.graph_module.children()):
        raise NeedsRetracing("It has a subgraph.")
    module = remove_assertion_nodes(GraphModule(program.graph_module, copy.deepcopy(program.graph)))
    graph = module.graph

    def unfinished() -> list[Node]:
        # By itself fx would keep an unused dropout, and all that leads to it.
        graph.eliminate_dead_code(lambda node: node.op != "call_function")
        return [node for node in _calls(graph) if not is_translated(node.target) or _may_alias(node.target)]

    with _detect_fake_mode_from_gm(module), enable_python_dispatcher():
        _make_functional(graph)
        axes = _axes(graph)
        for node in unfinished():
            for part in _decompose(node, decompositions):
                _read_from_inputs(part, axes)
    if left := unfinished():
        raise NeedsRetracing(f"{left[0].target} is left.")
    result = copy.copy(program)
    result._graph_module, result._graph_signature = module, _signature_for(graph, program.graph_signature)
    return result


def _calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _writes(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def _may_alias(target: Any) -> bool:
    """Whether it writes, or is a composite that may return its input, as `reshape` does. torch keeps neither."""
    is_composite = isinstance(target, OpOverload) and _is_cia_op(target)
    return _writes(target) or (is_composite and not _is_preservable_cia_op(target))


def _make_functional(graph: Graph) -> None:
    """`x += y` becomes `x + y`. The trace has later readers of `x` read the result already, but not those of a view."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharers: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if node.target is aten.detach_.default:
            node.target = aten.detach.default
        elif _writes(node.target):
            aliases = [each for storage in _storages(node.all_input_nodes[0]) for each in sharers.pop(storage, [])]
            is_read_later = any(order[user] > order[node] for each in aliases for user in each.users)
            if is_read_later or any(each.op == "placeholder" for each in aliases):
                raise NeedsRetracing(f"{node.target} writes into a tensor that has another name.")
            node.target = _out_of_place(node)
        for storage in _storages(node):
            sharers.setdefault(storage, []).append(node)


def _storages(node: Node) -> list[int]:
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return [value.untyped_storage()._cdata for value in values if isinstance(value, torch.Tensor)]


def _out_of_place(node: Node) -> Any:
    writer: Any = node.target
    first, *others = writer._schema.arguments
    plain: Any = getattr(getattr(aten, writer._opname.removesuffix("_"), None), writer._overloadname, None)
    if plain is None or _writes(plain) or not first.is_write or any(each.is_write for each in others):
        raise NeedsRetracing(f"{writer} has no plain form.")
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    # In place, the result keeps the type of what it overwrites.
    if plain(*args, **kwargs).dtype != node.meta["val"].dtype:
        raise NeedsRetracing(f"{writer} also converts.")
    return plain


def _decompose(node: Node, decompositions: Mapping[Any, Any]) -> list[Node]:
    """Trace this one call, and put what it is made of in its place."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return node.target(*args, **kwargs)

    parts = make_fx(call, decompositions)(*(each.meta["val"] for each in inputs)).graph
    if parts.find_nodes(op="get_attr"):
        raise NeedsRetracing(f"{node.target} needs a constant.")
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(parts, copies)
    for part in _calls(parts):
        copies[part].meta = {**node.meta, "val": part.meta.get("val")}
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for picker in list(node.users):
            picker.replace_all_uses_with(result[picker.args[1]])
    return [copies[part] for part in _calls(parts)]


def _axes(graph: Graph) -> dict[Any, tuple[Node, int]]:
    """For each dynamic size, an input that has it and the axis. Those that the trace reads anyway come first."""
    read: list[Any] = [node.args for node in graph.find_nodes(op="call_function", target=aten.sym_size.int)]
    places = [(node, axis) for node in graph.find_nodes(op="placeholder") for axis in range(node.meta["val"].ndim)]
    sizes = {place: place[0].meta["val"].shape[place[1]] for place in places}
    ordered = [place for place in (*read, *places) if isinstance(sizes.get(place), torch.SymInt)]
    return {sizes[place].node.expr: place for place in reversed(ordered)}


def _read_from_inputs(node: Node, axes: Mapping[Any, tuple[Node, int]]) -> None:
    """A size that is a product of the inputs' axes is computed from those, so that all its readers share them."""
    if not isinstance(size := node.meta["val"], torch.SymInt):
        return
    factors = sympy.Mul.make_args(size.node.expr)
    if size.node.expr.is_number or not all(each in axes or each.is_Integer for each in factors):
        return

    def call(target: Any, *args: Any) -> Node:
        added = node.graph.call_function(target, args)
        added.meta = {**node.meta, "val": target(*torch.fx.map_arg(args, lambda each: each.meta["val"]))}
        return added

    with node.graph.inserting_before(node):
        terms: list[Any] = [call(aten.sym_size.int, *axes[each]) if each in axes else int(each) for each in factors]
        node.replace_all_uses_with(reduce(lambda product, term: call(operator.mul, product, term), reversed(terms)))


def _signature_for(graph: Graph, signature: Any) -> Any:
    """It knows each output by the name of its node."""
    renamed = copy.deepcopy(signature)
    for spec, node in zip(renamed.output_specs, torch.utils._pytree.tree_leaves(graph.output_node().args), strict=True):
        spec.arg = type(spec.arg)(node.name)
    return renamed
