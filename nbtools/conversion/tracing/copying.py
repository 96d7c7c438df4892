"""Extend a graph that was traced on a few blocks to the model's full depth, by copying those blocks (the templates)."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.conversion.plan import PartPlan
from nbtools.conversion.tracing.blocks import BlockStack
from nbtools.graph.provenance import MODULE, is_inside, module_of
from nbtools.graph.values import name_of


@dataclass
class _Template:
    """A traced block, as the graph has it."""

    nodes: list[ir.Node]
    """The nodes that a copy needs. What the block computes from masks and positions alone is shared instead."""
    inputs: list[ir.Value]
    """Its weights and its cache inputs."""
    entering: ir.Value | None
    """The hidden states that it takes."""
    leaving: ir.Value | None
    """The hidden states that it passes on. An encoder's graph keeps only the key and value projections of the
    decoder's blocks, and those form no chain."""


def copy_blocks(graph: ir.Graph, part: PartPlan, stack: BlockStack) -> None:
    """Add a copy of its template for each block that was not traced, and chain the hidden states through them all.

    The weights must still be inputs of `graph`, under their PyTorch names. Each copy's weights are added as inputs too.
    """
    templates = {index: _read_template(graph, part, stack, index) for index in stack.traced[1:]}
    inputs, outputs = ({name_of(value): value for value in values} for values in (graph.inputs, graph.outputs))
    last = templates[stack.traced[-1]]
    leaving = last.leaving
    readers = [use for use in leaving.uses() if use.node not in last.nodes] if leaving else []
    state = None
    for index, source in enumerate(stack.templates[1:], 1):
        template = templates[source]
        if index == source:
            _reconnect(template, state)
            state = template.leaving
            continue
        paths, ports = (stack.block(source), stack.block(index)), _map_cache_names(part, stack, source, index)
        copies = {template.entering: state} if template.entering and state else {}
        for value in template.inputs:
            name = ports.get(name_of(value)) or _move_path(name_of(value), *paths)
            if name not in inputs:
                inputs[name] = _create_value_like(value, name)
                graph.inputs.append(inputs[name])
            copies[value] = inputs[name]
        graph.extend([_copy_node(node, copies, *paths) for node in template.nodes])
        for name in ports.keys() & outputs.keys():
            outputs[ports[name]] = copies[outputs[name]]
            outputs[ports[name]].name = ports[name]
        state = template.leaving and copies[template.leaving]
    for reader in readers:
        reader.node.replace_input_with(reader.idx, state)
    if leaving and state and leaving.is_graph_output():
        outputs[name_of(leaving)] = state
        state.name, leaving.name = leaving.name, state.name
    graph.outputs.clear()
    graph.outputs.extend(outputs[each.name] for each in part.outputs if each.name in outputs)


def _read_template(graph: ir.Graph, part: PartPlan, stack: BlockStack, index: int) -> _Template:
    path, ports = stack.block(index), _map_cache_names(part, stack, index, index)
    nodes = [node for node in graph if is_inside(module_of(node), path)]
    inputs = [value for value in graph.inputs if value.name in ports or is_inside(name_of(value), path)]
    entering = _find_state_input(graph, nodes, stack.block(max(each for each in stack.traced if each < index)))
    sources = [*inputs, entering] if entering else inputs
    # A later block may read a size from this one, which is the same in every copy.
    computed = _list_dependents((node for node in nodes if node.op_type != "Shape"), sources)
    leaving = _find_state_output(computed, set(nodes), ports, path)
    if leaving and not entering:
        raise Error(f"{path} does not take its input straight from the block before it.")
    return _Template(_list_dependents(nodes, sources), inputs, entering, leaving)


def _list_dependents(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> list[ir.Node]:
    """List those of `nodes` that read one of `sources`, directly or through each other."""
    reached, found = set(sources), []
    for node in nodes:
        if _has_subgraph(node) or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found


def _find_state_output(
    computed: list[ir.Node], inside: set[ir.Node], ports: Collection[str], path: str
) -> ir.Value | None:
    """Find the hidden states that a block passes on: its one result that is not a cache output."""
    leaving = [
        value
        for node in computed
        for value in node.outputs
        if not inside.issuperset(value.consumers()) or (value.is_graph_output() and value.name not in ports)
    ]
    if len(leaving) > 1:
        raise Error(f"{path} returns {len(leaving)} values, where a copy can chain only one.")
    return next(iter(leaving), None)


def _find_state_input(graph: ir.Graph, nodes: list[ir.Node], previous: str) -> ir.Value | None:
    """Find the hidden states that enter a block: the last floats that it reads from the `previous` traced block.

    Anything else that it reads from there, such as a position bias, is shared by all blocks.
    """
    inside = set(nodes)
    before = (value for node in graph if is_inside(module_of(node), previous) for value in node.outputs)
    read = [value for value in before if inside.intersection(value.consumers())]
    return next((value for value in reversed(read) if not value.dtype or value.dtype.is_floating_point()), None)


def _reconnect(template: _Template, state: ir.Value | None) -> None:
    """Feed a traced block with `state`, since copies may now stand between it and the traced block before it."""
    if state and template.entering:
        for use in template.entering.uses():
            if use.node in template.nodes:
                use.node.replace_input_with(use.idx, state)
        template.entering = state


def _map_cache_names(part: PartPlan, stack: BlockStack, source: int, index: int) -> dict[str, str]:
    """Map the names of the cache inputs and outputs of block `source` to those of block `index`."""
    names = {
        each.port: each.name for each in (*part.inputs, *part.outputs) if each.port and stack.path == part.stacks[-1]
    }
    return {name: names[replace(port, layer=index)] for port, name in names.items() if port.layer == source}


def _has_subgraph(node: ir.Node) -> bool:
    return any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())


def _copy_node(node: ir.Node, copies: dict[ir.Value, ir.Value], source: str, target: str) -> ir.Node:
    """Copy a node of the block `source` for the block `target`, and add its outputs to `copies`."""
    if _has_subgraph(node):
        raise Error(f"{module_of(node)} holds a subgraph ({node.op_type}), which cannot be copied.")
    copies.update({value: _create_value_like(value, f"{value.name}.{target}") for value in node.outputs})
    return ir.Node(
        node.domain,
        node.op_type,
        [value and copies.get(value, value) for value in node.inputs],
        list(node.attributes.values()),
        outputs=[copies[value] for value in node.outputs],
        metadata_props={**node.metadata_props, MODULE: _move_path(module_of(node), source, target)},
    )


def _move_path(path: str, source: str, target: str) -> str:
    """Turn a path inside the block `source` into the same path inside the block `target`."""
    return target + path.removeprefix(source)


def _create_value_like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else value.shape.copy())
