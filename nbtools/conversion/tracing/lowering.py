"""Lower a captured program to the operators that have an ONNX translation, touching only the nodes that need it.

torch does this by running the whole program twice more on fake tensors, which costs more than the capture did.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from nbtools.compat import torch_onnx
from nbtools.compat.torch_export import record_less_metadata

aten = torch.ops.aten
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


class NeedsRetracing(Exception):
    """The program cannot be lowered node by node, for example because it writes into an input.

    The message completes a sentence that ends in "because".
    """


def lower_program(
    program: ExportedProgram, is_translated: Callable[[Any], bool], decompositions: Mapping[Any, Any]
) -> ExportedProgram:
    """Return a copy of `program` with no in-place operator, no dead code, and a translation for every node."""
    if any(isinstance(each, GraphModule) for each in program.graph_module.children()):
        raise NeedsRetracing("it has a subgraph")
    module = torch_onnx.copy_without_assertions(program)
    graph = module.graph

    def list_unfinished() -> list[Node]:
        # By itself fx would keep an unused dropout, and all that leads to it.
        graph.eliminate_dead_code(lambda node: node.op != "call_function")
        # torch's own decomposition keeps no operator that may alias, even one that has a translation.
        return [
            node for node in _list_calls(graph) if not is_translated(node.target) or torch_onnx.may_alias(node.target)
        ]

    with torch_onnx.use_fake_tensors(module), record_less_metadata():
        _make_functional(graph)
        _match_scalar_types(graph)
        axes = _find_input_axes(graph)
        for node in list_unfinished():
            for part in _decompose(node, decompositions):
                _compute_from_inputs(part, axes)
    if left := list_unfinished():
        raise NeedsRetracing(f"{left[0].target} does not decompose by itself")
    return torch_onnx.replace_graph(program, module)


def _list_calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _make_functional(graph: Graph) -> None:
    """Replace each in-place operator, so that `x += y` becomes `x + y`.

    In the trace, later readers of `x` already read the result. Those of its base or of another view do not, so they
    get a base that the result is scattered into.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharers: dict[int, list[Node]] = {}
    for node in list(graph.nodes):
        current = [node]
        if node.target is aten.detach_.default:
            node.target = aten.detach.default
        elif torch_onnx.is_in_place(node.target):
            written = torch_onnx.list_storage_ids(node.all_input_nodes[0])
            aliases = [each for storage in written for each in sharers.pop(storage, [])]
            if any(each.op == "placeholder" for each in aliases):
                raise NeedsRetracing(f"{node.target} writes into an input")
            # A node with no place in the order was added for an earlier write.
            readers = [user for each in aliases for user in each.users if order.get(user, -1) > order[node]]
            plain = _find_out_of_place(node)
            if readers:
                current = _write_through_views(node, aliases, readers)
            node.target = plain
        for each in current:
            for storage in torch_onnx.list_storage_ids(each):
                sharers.setdefault(storage, []).append(each)


def _write_through_views(write: Node, aliases: list[Node], readers: list[Node]) -> list[Node]:
    """Make `readers` see the result of `write`. The first of `aliases` is the base, and the others are its views.

    Returns:
        The new base, and the views of it that are read.
    """
    graph, following, written = write.graph, write.next, write.all_input_nodes[0]
    own_readers, view, result = list(write.users), written, write
    with graph.inserting_before(following):
        while view is not aliases[0]:
            if view.target not in _SCATTERS:
                raise NeedsRetracing(f"{write.target} writes into a view that {view.target} made")
            parent = view.all_input_nodes[0]
            result = graph.call_function(_SCATTERS[view.target], (parent, result, *view.args[1:]), view.kwargs)
            result.meta, view = {**write.meta, "val": parent.meta["val"]}, parent
        renewed = {aliases[0]: result}

        def renew(node: Node) -> Node:
            if node in aliases and node not in renewed:
                renewed[node] = graph.node_copy(node, renew)
            return renewed.get(node, node)

        for reader in dict.fromkeys(readers):
            for each in reader.all_input_nodes:
                reader.replace_input_with(each, renew(each))
        for reader in own_readers:
            reader.replace_input_with(write, renew(written))
    return list(renewed.values())


def _find_out_of_place(node: Node) -> Any:
    """Return the operator that computes what an in-place node does, into a new tensor."""
    plain = torch_onnx.find_out_of_place_operator(node.target)
    if plain is None:
        raise NeedsRetracing(f"{node.target} has no out-of-place form")
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    # In place, the result keeps the type of what it overwrites.
    if plain(*args, **kwargs).dtype != node.meta["val"].dtype:
        raise NeedsRetracing(f"{node.target} also casts its result")
    return plain


def _match_scalar_types(graph: Graph) -> None:
    """Give a number and a tensor one type where the exporter's own promotion of types fails.

    That is in `1.0 - mask` for a mask of integers, and in `x.clamp(0.5, 6)`.
    """
    for node in _list_calls(graph):
        if node.target not in (aten.clamp.default, aten.rsub.Scalar) or not node.meta["val"].is_floating_point():
            continue
        tensor, *numbers = node.args
        if node.target is aten.clamp.default:
            node.args = (tensor, *(float(each) if type(each) is int else each for each in numbers))
        if (given := node.all_input_nodes[0].meta["val"]).dtype != (dtype := node.meta["val"].dtype):
            with graph.inserting_before(node):
                cast = graph.call_function(aten.to.dtype, (tensor, dtype))
            cast.meta = {**node.meta, "val": given.to(dtype)}
            node.update_arg(0, cast)


def _decompose(node: Node, decompositions: Mapping[Any, Any]) -> list[Node]:
    """Trace this one call, and replace it by the operators that it is made of. Return the new nodes."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return node.target(*args, **kwargs)

    parts = make_fx(call, decompositions)(*(each.meta["val"] for each in inputs)).graph
    if parts.find_nodes(op="get_attr"):
        raise NeedsRetracing(f"{node.target} decomposes into a constant tensor")
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(parts, copies)
    for part in _list_calls(parts):
        copies[part].meta = {**node.meta, "val": part.meta.get("val")}
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for getitem in list(node.users):
            getitem.replace_all_uses_with(result[getitem.args[1]])
    return [copies[part] for part in _list_calls(parts)]


def _find_input_axes(graph: Graph) -> dict[Any, tuple[Node, int]]:
    """Map each dynamic size to an input and axis that has it, preferring those that the graph reads anyway."""
    read: list[Any] = [node.args for node in graph.find_nodes(op="call_function", target=aten.sym_size.int)]
    places = [(node, axis) for node in graph.find_nodes(op="placeholder") for axis in range(node.meta["val"].ndim)]
    sizes = {place: place[0].meta["val"].shape[place[1]] for place in places}
    ordered = [place for place in (*read, *places) if isinstance(sizes.get(place), torch.SymInt)]
    return {sizes[place].node.expr: place for place in reversed(ordered)}


def _compute_from_inputs(node: Node, axes: Mapping[Any, tuple[Node, int]]) -> None:
    """Compute a size that is a product of input axes from those axes, so that all its readers share the nodes."""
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
