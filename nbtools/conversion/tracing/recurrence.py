"""Write each recurrence as a standard `Scan` over the tokens. Its placeholder has the rule as its operator type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from nbtools.conversion.tracing.placeholders import find_placeholders
from nbtools.graph.analysis.recurrence import Rule, decays_by_channel
from nbtools.graph.provenance import RECURRENCE, module_of
from nbtools.graph.tidy import inherit
from nbtools.graph.values import dims_of

Op = Callable[..., ir.Value]


def expand_recurrences(graph: ir.Graph) -> None:
    """Replace each placeholder with its `Scan`."""
    for node in find_placeholders(graph, list(Rule)):
        rule, (state, *per_token) = Rule(node.op_type), (value for value in node.inputs if value)
        constants = [per_token.pop()] if rule == Rule.SELECTIVE else []
        body = _build_body(rule, state, per_token, constants, module_of(node))
        axes: dict[str, Any] = {
            "num_scan_inputs": len(per_token),
            "scan_input_axes": [1] * len(per_token),
            "scan_output_axes": [1],
        }
        scan = ir.node("Scan", [state, *per_token], {"body": body, **axes}, num_outputs=2)
        _declare_body_shapes(body, [state, *per_token], node.outputs)
        for each in (scan, *body):
            inherit(each, node)
        scan.metadata_props[RECURRENCE] = rule
        ir.convenience.replace_nodes_and_values(graph, node, [node], [scan], node.outputs, scan.outputs)


def _declare_body_shapes(body: ir.Graph, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
    """ONNX Runtime needs them to allocate the results. All but the state lose the axis of the tokens."""
    for inner_values, outer_values in ((body.inputs, inputs), (body.outputs, outputs)):
        for index, (inner, outer) in enumerate(zip(inner_values, outer_values, strict=True)):
            if dims := dims_of(outer):
                inner.shape = ir.Shape(
                    [None, *(dim if isinstance(dim, int) else None for dim in dims[2 if index else 1 :])]
                )


def _build_body(
    rule: Rule, state: ir.Value, per_token: Sequence[ir.Value], constants: Sequence[ir.Value], module: str
) -> ir.Graph:
    tape = ir.tape.Tape()

    def op(op_type: str, *operands: ir.Value | list[int], **attributes: list[int]) -> ir.Value:
        inputs = [each if isinstance(each, ir.Value) else op("Constant", value_ints=each) for each in operands]
        result = tape.op(op_type, inputs, attributes)
        result.name = f"{module}/step/{op_type}_{len(tape.nodes)}"
        return result

    inputs = [ir.Value(name=f"{module}/step/input_{index}", type=state.type) for index in range(1 + len(per_token))]
    if rule == Rule.SELECTIVE:
        outputs = _step_selective(op, *inputs, *constants)
    elif rule == Rule.RUNNING_MAXIMUM:
        maximum = op("Max", op("Add", inputs[0], inputs[1]), inputs[2])
        outputs = [maximum, op("Identity", maximum)]
    else:
        outputs = _step_gated(op, [3] if decays_by_channel(per_token[3]) else [2, 3], *inputs)
    for output in outputs:
        output.type = state.type
    return ir.Graph(inputs, outputs, nodes=tape.nodes, name=rule.value)


def _step_gated(
    op: Op,
    decay_axes: list[int],
    state: ir.Value,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    log_decay: ir.Value,
    beta: ir.Value | None = None,
) -> list[ir.Value]:
    state = op("Mul", state, op("Unsqueeze", op("Exp", log_decay), decay_axes))
    written = op("Unsqueeze", value, [2])
    if beta is not None:
        recalled = op("MatMul", op("Unsqueeze", key, [2]), state)
        written = op("Mul", op("Sub", written, recalled), op("Unsqueeze", beta, [2, 3]))
    state = op("Add", state, op("Mul", op("Unsqueeze", key, [3]), written))
    return [state, op("Squeeze", op("MatMul", op("Unsqueeze", query, [2]), state), [2])]


def _step_selective(
    op: Op, state: ir.Value, c: ir.Value, b: ir.Value, x: ir.Value, time_step: ir.Value, a: ir.Value
) -> list[ir.Value]:
    # Computed for each token in turn, since the decays of a whole prompt would be tokens x channels x state size.
    decay = op("Exp", op("Mul", op("Unsqueeze", time_step, [2]), a))
    written = op("Mul", op("Unsqueeze", op("Mul", time_step, x), [2]), op("Unsqueeze", b, [1]))
    state = op("Add", op("Mul", state, decay), written)
    return [state, op("Squeeze", op("MatMul", state, op("Unsqueeze", c, [2])), [2])]
