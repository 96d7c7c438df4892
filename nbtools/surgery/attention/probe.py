"""Evaluate a value that depends only on sizes and on the attention mask, without running the model around it."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.feeds import build_feeds
from nbtools.surgery.attention.lengths import LENGTH_AXIS, list_measured_dims
from nbtools.surgery.attention.site import UnsupportedAttention
from nbtools.surgery.builder import INT64, NodeBuilder
from nbtools.surgery.draft import Draft

_FED_ROLES = (Role.MASK, Role.PAST_LENGTH)


class MaskProbe:
    """The nodes that compute one value of a decoder, copied into a small model. Each `Shape` becomes an input."""

    def __init__(self, draft: Draft, value: ir.Value, past: ir.Value) -> None:
        from nbtools.runtime.runner import Runner, RuntimeOptions

        self._draft = draft
        self._axis_meanings = _map_axis_names(draft, past)
        self._copies: dict[ir.Value, ir.Value] = {}
        self._inputs: dict[str, Role | ir.Shape] = {}
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(draft.model.opset_imports), name="probe")
        self._builder = NodeBuilder(graph)
        (result,) = self._builder.add_node("Identity", [self._copy(value)], {}).outputs
        result.name, result.type = "result", value.type
        graph.outputs.append(result)
        model = ir.Model(graph, ir_version=draft.model.ir_version)
        self._runner = Runner(model, RuntimeOptions(threads=1), "mask")

    def __call__(self, mask: np.ndarray, new: int) -> np.ndarray:
        """Evaluate the value for a step of `new` tokens. `mask` covers the past tokens too."""
        rows, total = mask.shape
        sizes = {"rows": rows, "new": new, "past": total - new, "total": total}
        bindings = {symbol: sizes[meaning] for symbol, meaning in self._axis_meanings.items()}
        by_role: dict[Role, np.ndarray] = {
            Role.MASK: mask.astype(np.int64),
            Role.PAST_LENGTH: np.array([total - new], np.int32),
        }
        feeds = {
            name: by_role[source] if isinstance(source, Role) else np.array(source.evaluate(bindings).numpy(), np.int64)
            for name, source in self._inputs.items()
        }
        # `cast_ports` may have given the mask another type.
        return self._runner.run(build_feeds(self._builder.graph, feeds))["result"]

    def _copy(self, value: ir.Value) -> ir.Value:
        if value not in self._copies:
            self._copy_producer(value)
        return self._copies[value]

    def _copy_producer(self, value: ir.Value) -> None:
        node, port = value.producer(), self._draft.ports.get(name_of(value))
        if node is None and port and port.role in _FED_ROLES:
            self._add_input(value, port.role, value.dtype)
        elif node is None and value.const_value is not None:
            self._copies[value] = self._builder.add_initializer("constant", copy.copy(value.const_value))
        elif node is None or any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values()):
            raise UnsupportedAttention("its mask or its positions depend on more than the lengths and the padding")
        elif (shape := self._resolve_shape(node)) is not None:
            self._add_input(value, shape, INT64)
        else:
            inputs = [each and self._copy(each) for each in node.inputs]
            count = len(node.outputs)
            copied = self._builder.add_node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=count)
            self._copies.update(zip(node.outputs, copied.outputs, strict=True))

    def _add_input(self, value: ir.Value, source: Role | ir.Shape, dtype: ir.DataType | None) -> None:
        graph_input = self._copies[value] = ir.val(self._builder.fresh("input"), dtype or INT64)
        self._builder.graph.inputs.append(graph_input)
        self._inputs[name_of(graph_input)] = source

    def _resolve_shape(self, node: ir.Node) -> ir.Shape | None:
        """Return the output of a `Shape` node, if the step's sizes determine it."""
        dims = list_measured_dims(node)
        shape = ir.Shape(dims)
        return shape if None not in dims and shape.free_symbols() <= self._axis_meanings.keys() else None


def _map_axis_names(draft: Draft, past: ir.Value) -> Mapping[str, str]:
    """Map the graph's axis names to what they stand for: `rows`, `new`, `past` or `total`."""
    axes = [
        (draft.port(Role.TOKENS), 0, "rows"),
        (draft.port(Role.TOKENS), 1, "new"),
        (draft.port(Role.MASK), 1, "total"),
    ]
    if draft.port(Role.PAST_LENGTH) is None:
        axes += [(past, LENGTH_AXIS, "past"), (draft.port(Role.PRESENT), LENGTH_AXIS, "total")]
    named = (((dims_of(value) or [])[axis], meaning) for value, axis, meaning in axes if value)
    return {symbol: meaning for symbol, meaning in named if isinstance(symbol, str)}
