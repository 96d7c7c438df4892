"""Extend a graph that was traced on two blocks to the model's full depth, by copying the second (the template)."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.conversion.plan import PartPlan
from nbtools.conversion.tracing.blocks import TRACED_BLOCKS, BlockStack
from nbtools.graph.provenance import MODULE, is_inside, module_of
from nbtools.graph.values import name_of

_TEMPLATE = TRACED_BLOCKS - 1


def copy_blocks(graph: ir.Graph, part: PartPlan, stack: BlockStack) -> None:
    """Append a copy of the template for each remaining block, and chain the hidden states through the copies.

    The weights must still be inputs of `graph`, under their PyTorch names. Each copy's weights are added as inputs too.
    """
    template = [node for node in graph if is_inside(module_of(node), stack.block(_TEMPLATE))]
    outputs = {name_of(value): value for value in graph.outputs}
    leaving = _find_state_output(template, stack, _map_cache_names(part, stack, _TEMPLATE))
    # An encoder's graph keeps only the key and value projections of the decoder's blocks, and those form no chain.
    entering = leaving and _find_state_input(graph, template, stack)
    readers = [use for use in leaving.uses() if use.node not in template] if leaving else []
    state = leaving
    for index in range(TRACED_BLOCKS, stack.depth):
        ports = _map_cache_names(part, stack, index)
        copies = {**({entering: state} if entering and state else {}), **_add_block_inputs(graph, ports, stack, index)}
        graph.extend([_copy_node(node, copies, stack, index) for node in template])
        for name in ports.keys() & outputs.keys():
            outputs[ports[name]] = copies[outputs[name]]
            outputs[ports[name]].name = ports[name]
        state = leaving and copies[leaving]
    for reader in readers:
        reader.node.replace_input_with(reader.idx, state)
    if leaving and state and leaving.is_graph_output():
        outputs[name_of(leaving)] = state
        state.name, leaving.name = leaving.name, state.name
    graph.outputs.clear()
    graph.outputs.extend(outputs[each.name] for each in part.outputs if each.name in outputs)


def _find_state_output(template: list[ir.Node], stack: BlockStack, ports: Collection[str]) -> ir.Value | None:
    """Find the hidden states that the template passes on: its one result that is not a KV cache output."""
    inside = set(template)
    leaving = [
        value
        for node in template
        for value in node.outputs
        if not inside.issuperset(value.consumers()) or (value.is_graph_output() and value.name not in ports)
    ]
    if len(leaving) > 1:
        raise Error(f"{stack.block(_TEMPLATE)} returns {len(leaving)} values, where a copy can chain only one.")
    return next(iter(leaving), None)


def _find_state_input(graph: ir.Graph, template: list[ir.Node], stack: BlockStack) -> ir.Value:
    """Find the hidden states that enter the template: the last value that it reads from the block before.

    Anything else that it reads from there, such as a position bias, is shared by all blocks.
    """
    before = [node for node in graph if is_inside(module_of(node), stack.block(_TEMPLATE - 1))]
    inside = set(template)
    passed_on = [value for node in before for value in node.outputs if inside.intersection(value.consumers())]
    if not passed_on:
        raise Error(f"{stack.block(_TEMPLATE)} does not take its input straight from the block before it.")
    return passed_on[-1]


def _map_cache_names(part: PartPlan, stack: BlockStack, index: int) -> dict[str, str]:
    """Map the names of the template's KV cache inputs and outputs to those of block `index`."""
    names = {
        each.port: each.name for each in (*part.inputs, *part.outputs) if each.port and stack.path == part.stacks[-1]
    }
    return {name: names[replace(port, layer=index)] for port, name in names.items() if port.layer == _TEMPLATE}


def _add_block_inputs(
    graph: ir.Graph, ports: dict[str, str], stack: BlockStack, index: int
) -> dict[ir.Value, ir.Value]:
    """Add the weights and KV cache inputs of block `index` to the graph. Return them by the template's own."""
    added = {}
    for value in list(graph.inputs):
        name = ports.get(name_of(value)) or _move_path(name_of(value), stack, index)
        if name != value.name:
            added[value] = _create_value_like(value, name)
            graph.inputs.append(added[value])
    return added


def _copy_node(node: ir.Node, copies: dict[ir.Value, ir.Value], stack: BlockStack, index: int) -> ir.Node:
    """Copy a node for block `index`, and add its outputs to `copies`."""
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        raise Error(f"{module_of(node)} holds a subgraph ({node.op_type}), which cannot be copied.")
    copies.update({value: _create_value_like(value, f"{value.name}.{index}") for value in node.outputs})
    return ir.Node(
        node.domain,
        node.op_type,
        [value and copies.get(value, value) for value in node.inputs],
        list(node.attributes.values()),
        outputs=[copies[value] for value in node.outputs],
        metadata_props={**node.metadata_props, MODULE: _move_path(module_of(node), stack, index)},
    )


def _move_path(path: str, stack: BlockStack, index: int) -> str:
    """Turn a path inside the template into the same path inside block `index`."""
    template = stack.block(_TEMPLATE)
    return stack.block(index) + path.removeprefix(template) if is_inside(path, template) else path


def _create_value_like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else value.shape.copy())
