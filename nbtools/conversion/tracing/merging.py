"""Build the "merged" layout: one decoder that computes the cross-attention cache unless `use_cache_branch` is true."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import DECODER, ENCODER, Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import tidy
from nbtools.graph.values import dims_of, name_of

CROSS = "cross"
"""The graph that projects the encoder's states to keys and values. It becomes a branch of the decoder."""

_LENGTH_AXIS = 2
# On the first step callers pass placeholders of any length, so these axes must not share a name with real ones.
_UNCHECKED_LENGTHS = {Role.PAST: "past_decoder_sequence_length", Role.CROSS: "past_encoder_sequence_length"}


def merge_decoder(bundle: Bundle) -> Bundle:
    """Merge the cross-attention projections into the decoder.

    Only the choice of caches is inside the `If`. The blocks follow it once, in the main graph, where surgeries can
    reach them.
    """
    model = snapshot(bundle[DECODER])
    graph = model.graph
    cross = snapshot(bundle[CROSS]).graph
    graph.opset_imports.update(cross.opset_imports)
    ports = dict(bundle.ports[DECODER])
    # Callers fill these in by position: self key, self value, cross key, cross value, layer by layer.
    caches = sorted(
        (value for value in graph.inputs if ports[name_of(value)].layer is not None),
        key=lambda value: _sort_key(ports[name_of(value)]),
    )
    chosen = {value: ir.Value(name=f"{value.name}_chosen", type=value.type, shape=value.shape) for value in caches}
    ir.convenience.replace_all_uses_with(list(chosen), list(chosen.values()))
    computed = {bundle.ports[CROSS][name_of(value)]: value for value in cross.outputs}
    for value in caches:
        port, dims = ports[name_of(value)], dims_of(value) or []
        value.shape = ir.Shape([*dims[:_LENGTH_AXIS], _UNCHECKED_LENGTHS[port.role], *dims[_LENGTH_AXIS + 1 :]])
        if port.role == Role.CROSS:
            chosen[value].name = name = name_of(computed[port])
            computed[port].name = f"{name}_computed"
            ports[name] = port
            graph.outputs.append(chosen[value])
    encoded = cross.inputs.pop()
    flag = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
    branches = {
        "then_branch": _build_branch("cached", [ir.node("Identity", [value]) for value in caches]),
        "else_branch": _build_first_step(
            graph, cross, [computed.get(ports[name_of(value)], value) for value in caches]
        ),
    }
    graph.append(ir.node("If", [flag], branches, outputs=list(chosen.values()), name="/If"))
    ports.update({name_of(encoded): Port(Role.ENCODED), name_of(flag): Port(Role.BRANCH)})
    inputs = [*(value for value in graph.inputs if value not in chosen), encoded, *caches, flag]
    outputs = sorted(graph.outputs, key=lambda value: _sort_key(ports[name_of(value)]))
    graph.inputs[:], graph.outputs[:] = inputs, outputs
    tidy(model)
    return replace(
        bundle, parts={ENCODER: bundle[ENCODER], DECODER: model}, ports={ENCODER: bundle.ports[ENCODER], DECODER: ports}
    )


def _sort_key(port: Port) -> tuple[int, bool, str]:
    """Return the sort key of an input or output: by layer, then self before cross, then key before value."""
    return -1 if port.layer is None else port.layer, port.role == Role.CROSS, port.entry or ""


def _build_first_step(graph: ir.Graph, cross: ir.Graph, results: list[ir.Value]) -> ir.Graph:
    """Build the branch that runs the projections of `cross` and empties the self cache. Its weights move to `graph`."""
    zero, axis = (
        ir.val(name, const_value=ir.tensor(np.array([number]), name=name))
        for name, number in (("no_past", 0), ("past_axis", _LENGTH_AXIS))
    )
    nodes, weights = list(cross), list(cross.initializers.values())
    cross.outputs.clear()
    cross.initializers.clear()
    cross.remove(nodes)
    # A subgraph may not reuse any name of the graph around it, and the two were named apart.
    taken = {*graph.initializers, *(value.name for node in graph for value in node.outputs)}
    for value in (*weights, zero, axis, *(value for node in nodes for value in node.outputs)):
        value.name = f"first_step/{value.name}" if value.name in taken else value.name
    for value in (*weights, zero, axis):
        graph.register_initializer(value)
    last = [value.producer() or ir.node("Slice", [value, zero, zero, axis]) for value in results]
    return _build_branch("first_step", last, [node for node in nodes if node not in last])


def _build_branch(name: str, last: list[ir.Node], earlier: list[ir.Node] | None = None) -> ir.Graph:
    """Build a subgraph that returns the first output of each node in `last`."""
    for node in last:
        node.outputs[0].type = node.outputs[0].type or next(value.type for value in node.inputs if value)
    return ir.Graph([], [node.outputs[0] for node in last], nodes=[*(earlier or []), *last], name=name)
