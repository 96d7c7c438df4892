"""Grow a graph that was traced on two blocks to the model's full depth."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.conversion.plan import PartPlan
from nbtools.conversion.tracing.blocks import TRACED, Stack
from nbtools.graph.provenance import MODULE, is_inside, module_of
from nbtools.graph.values import name_of

_TEMPLATE = TRACED - 1


def copy_blocks(graph: ir.Graph, part: PartPlan, stack: Stack) -> None:
    """The weights have to be inputs of `graph` still, under their own names. Each copy's are added the same way."""
    template = [node for node in graph if is_inside(module_of(node), stack.block(_TEMPLATE))]
    outputs = {name_of(value): value for value in graph.outputs}
    leaving = _state_leaving(template, stack, _port_names(part, stack, _TEMPLATE))
    # An encoder's graph keeps only the key and value projections of the decoder's blocks, and those form no chain.
    entering = leaving and _state_entering(graph, template, stack)
    readers = [use for use in leaving.uses() if use.node not in template] if leaving else []
    state = leaving
    for index in range(TRACED, stack.depth):
        ports = _port_names(part, stack, index)
        copies = {**({entering: state} if entering and state else {}), **_inputs_for(graph, ports, stack, index)}
        graph.extend([_copy(node, copies, stack, index) for node in template])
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


def _state_leaving(template: list[ir.Node], stack: Stack, ports: Collection[str]) -> ir.Value | None:
    inside = set(template)
    leaving = [
        value
        for node in template
        for value in node.outputs
        if not inside.issuperset(value.consumers()) or (value.is_graph_output() and value.name not in ports)
    ]
    if len(leaving) > 1:
        raise Error(f"{stack.block(_TEMPLATE)} hands on {len(leaving)} values, where a copy can chain only one.")
    return next(iter(leaving), None)


def _state_entering(graph: ir.Graph, template: list[ir.Node], stack: Stack) -> ir.Value:
    """The last thing that the block before computes. What else the template takes from it, every block shares."""
    before = [node for node in graph if is_inside(module_of(node), stack.block(_TEMPLATE - 1))]
    inside = set(template)
    handed_on = [value for node in before for value in node.outputs if inside.intersection(value.consumers())]
    if not handed_on:
        raise Error(f"{stack.block(_TEMPLATE)} does not take its input straight from the block before it.")
    return handed_on[-1]


def _port_names(part: PartPlan, stack: Stack, index: int) -> dict[str, str]:
    """From the names of the template's cache ports to those of block `index`."""
    names = {
        each.port: each.name for each in (*part.inputs, *part.outputs) if each.port and stack.path == part.stacks[-1]
    }
    return {name: names[replace(port, layer=index)] for port, name in names.items() if port.layer == _TEMPLATE}


def _inputs_for(graph: ir.Graph, ports: dict[str, str], stack: Stack, index: int) -> dict[ir.Value, ir.Value]:
    added = {}
    for value in list(graph.inputs):
        name = ports.get(name_of(value)) or _moved(name_of(value), stack, index)
        if name != value.name:
            added[value] = _like(value, name)
            graph.inputs.append(added[value])
    return added


def _copy(node: ir.Node, copies: dict[ir.Value, ir.Value], stack: Stack, index: int) -> ir.Node:
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        raise Error(f"{module_of(node)} holds a subgraph ({node.op_type}), which cannot be copied.")
    copies.update({value: _like(value, f"{value.name}.{index}") for value in node.outputs})
    return ir.Node(
        node.domain,
        node.op_type,
        [value and copies.get(value, value) for value in node.inputs],
        list(node.attributes.values()),
        outputs=[copies[value] for value in node.outputs],
        metadata_props={**node.metadata_props, MODULE: _moved(module_of(node), stack, index)},
    )


def _moved(path: str, stack: Stack, index: int) -> str:
    template = stack.block(_TEMPLATE)
    return stack.block(index) + path.removeprefix(template) if is_inside(path, template) else path


def _like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else value.shape.copy())
