"""One graph that holds several forms of a model, such as before and after quantization, with a switch for each module.

ONNX Runtime loads it once, and can then run any mixture of the forms. The forms meet at the values that have the same
name in all of them. Where they compute such a shared value differently, an `If` node picks one computation. So this
works for any surgery that keeps some value names.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import tidy
from nbtools.graph.values import large_weights, name_of
from nbtools.graph.weights import Contents, bodies_of
from nbtools.runtime.probe import SwitchableEngine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.hand_edits.convert_opset import convert_opset
from nbtools.surgery.perform import perform
from nbtools.surgery.quantization.selection import get_module_label
from nbtools.surgery.quantization.static.node_units import LAYERS

SWITCHES = "nbtools_switches"

Scope = Mapping[str, ir.Value]


def _get_constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer that no caller can override, or `None` for any other value."""
    return value.const_value if value and value.is_initializer() and not value.is_graph_input() else None


class _SwitchBuilder:
    """Adds the switches and their `If` nodes to a copy of the first form."""

    def __init__(self, model: ir.Model, contents: Contents) -> None:
        self._model = model
        self._contents = contents
        stored = large_weights(model.graph)
        self._weights = {contents.number(tensor): value for value, tensor in stored if not value.is_graph_input()}
        self._chosen: dict[ir.Value, ir.Value] = {}
        self._switches = ir.val(SWITCHES, ir.DataType.INT64, ["modules"])
        # A name inside a branch must not shadow one around it.
        self._names = (f"{SWITCHES}/value_{number}" for number in itertools.count())
        model.graph.inputs.insert(0, self._switches)

    def switch(
        self, graph: ir.Graph, scope: Scope, ends: Sequence[ir.Value], node_lists: Sequence[list[ir.Node]], index: int
    ) -> None:
        """Let switch `index` choose how a shared value is computed.

        For each form, `ends` holds that value, and `node_lists` the nodes that compute it.
        """
        old = scope[name_of(ends[0])]
        setting = ir.node("Gather", [self._switches, self._add_scalar(index)])
        graph.append(setting)
        nodes, *others = (
            self._copy_nodes(form_nodes, end, scope) for form_nodes, end in zip(node_lists, ends, strict=True)
        )
        for form, other in enumerate(others, 1):
            is_chosen = ir.node("Equal", [setting.outputs[0], self._add_scalar(form)])
            graph.append(is_chosen)
            nodes = [
                ir.node(
                    "If", is_chosen.outputs, {"then_branch": _build_branch(other), "else_branch": _build_branch(nodes)}
                )
            ]
            nodes[0].outputs[0].name, nodes[0].outputs[0].type = next(self._names), old.type
        graph.extend(nodes)
        self._chosen[old] = nodes[0].outputs[0]

    def finish(self) -> None:
        """Put each `If` node's result in place of the value that it recomputes."""
        for old, new in self._chosen.items():
            new.name, new.shape = old.name, old.shape
            old.name = f"{old.name}_unswitched"
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        tidy(self._model)

    def _copy_nodes(self, form_nodes: list[ir.Node], end: ir.Value, scope: Scope) -> list[ir.Node]:
        """Copy one form's nodes to read from `scope`. The last one casts the result to the first form's type."""
        nodes: list[ir.Node] = []
        copies: dict[ir.Value, ir.Value] = {}

        def convert(value: ir.Value, has: ir.DataType | None, wanted: ir.DataType | None) -> ir.Value:
            is_same = has == wanted or None in (has, wanted)
            op_type, attributes = ("Identity", {}) if is_same else ("Cast", {"to": wanted})
            nodes.append(ir.node(op_type, [value], attributes, outputs=[ir.Value(name=next(self._names))]))
            return nodes[-1].outputs[0]

        def resolve(value: ir.Value) -> ir.Value:
            if (tensor := _get_constant(value)) is not None:
                return self._add_weight(tensor)
            if value not in copies:
                outer = scope[name_of(value)]
                copies[value] = outer if outer.dtype == value.dtype else convert(outer, outer.dtype, value.dtype)
                if is_quantized and (pair := _find_quantization_pair(value)):
                    # The module before this one may be in its float form, and this one still reads 8 bits.
                    for each in pair:
                        copies[value] = repeat(each, [copies[value], *(x and resolve(x) for x in each.inputs[1:])])[0]
            return copies[value]

        def embed(value: ir.Value) -> ir.Value:
            if (tensor := _get_constant(value)) is None:
                return resolve(value)
            nodes.append(ir.node("Constant", [], {"value": tensor}, outputs=[ir.Value(name=next(self._names))]))
            return nodes[-1].outputs[0]

        def repeat(node: ir.Node, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
            outputs = [ir.Value(name=next(self._names) if value.name else "") for value in node.outputs]
            nodes.append(ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()), outputs=outputs))
            return outputs

        is_quantized = any(node.op_type == "DequantizeLinear" for node in form_nodes)
        for node in form_nodes:
            if bodies_of(node):
                raise Error(f"blame() cannot take this step apart, since it replaced an {node.op_type} as a whole.")
            find = embed if _needs_weight_in_branch(node) else resolve
            outputs = repeat(node, [value and find(value) for value in node.inputs])
            copies.update(zip(node.outputs, outputs, strict=True))
        result = scope[name_of(end)]
        convert(copies[end], end.dtype, result.dtype).type = result.type
        return nodes

    def _add_scalar(self, number: int) -> ir.Value:
        return self._add_weight(ir.Tensor(np.array(number, np.int64)))

    def _add_weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Return an initializer with this tensor's contents. Equal tensors are stored once."""
        if (number := self._contents.number(tensor)) not in self._weights:
            own = copy.copy(tensor)
            own.name = f"{SWITCHES}/{number}"
            self._weights[number] = ir.val(own.name, const_value=own)
            self._model.graph.register_initializer(self._weights[number])
        return self._weights[number]


def _find_quantization_pair(value: ir.Value) -> tuple[ir.Node, ...]:
    """Return the `QuantizeLinear` and `DequantizeLinear` that round `value` to a fixed grid, if it comes from those."""
    second = value.producer()
    first = second.inputs[0].producer() if second and second.inputs and second.inputs[0] else None
    if first is None or second is None or (first.op_type, second.op_type) != ("QuantizeLinear", "DequantizeLinear"):
        return ()
    is_fixed = all(_get_constant(each) is not None for each in (*first.inputs[1:], *second.inputs[1:]))
    return (first, second) if is_fixed else ()


def _needs_weight_in_branch(node: ir.Node) -> bool:
    """Whether ONNX Runtime treats `node` as in the real graph only if its weight lies in the same branch."""
    if node.op_type == "Identity":
        return any(each.op_type == "MatMulNBits" and _needs_weight_in_branch(each) for each in node.successors())
    if node.op_type == "MatMulNBits":
        # With 4-bit weights from an outer graph, it leaves out the rounding of the activations.
        return node.attributes.get_int("bits", 4) == 4 and node.attributes.get_int("accuracy_level", 0) == 4
    # It fuses a weight's dequantization and a product with a float input or output, and would fail to load.
    uses = node.outputs[0].uses() if node.op_type == "DequantizeLinear" else ()
    products = [use.node for use in uses if use.idx == 1 and use.node.op_type in ("MatMul", "Gemm")]
    return any(
        not (each.inputs[0] and _find_quantization_pair(each.inputs[0]))
        or {reader.op_type for reader in each.successors()} != {"QuantizeLinear"}
        for each in products
    )


def _build_branch(nodes: list[ir.Node]) -> ir.Graph:
    return ir.Graph([], nodes[-1].outputs, nodes=nodes, name="form")


WeightSizes = dict[int, int]
"""The size in bytes of each distinct tensor, by the number that `Contents` gives it."""


@dataclass(frozen=True)
class _Computation:
    """The nodes by which one form computes a shared value from the shared values before it.

    Two forms that compute it in the same way have equal signatures.
    """

    nodes: list[ir.Node]
    signature: Hashable
    weights: WeightSizes


class SwitchableGraph:
    """Runs any mixture of `forms`, the first of which is the model before the step.

    A choice maps each module to the index of its form, which is 0 by default.
    """

    def __init__(self, forms: Sequence[Bundle], runtime_options: RuntimeOptions) -> None:
        forms = _align_opsets(forms)
        self._contents = Contents()
        self.weights: dict[str, list[WeightSizes]] = {}
        """For each module that differs between the forms, the weights of each form."""
        self._common_weights: WeightSizes = {}
        parts = {part: self._merge_models([form[part] for form in forms]) for part in forms[0]}
        self._switches = np.zeros(len(self.weights), np.int64)
        self._engine = SwitchableEngine(forms[0], runtime_options, parts, {SWITCHES: self._switches})

    def engine(self, choice: Mapping[str, int]) -> SwitchableEngine:
        """Set the switches to `choice`, and return the engine. Every call returns the same engine."""
        self._switches[:] = [choice.get(module, 0) for module in self.weights]
        return self._engine

    def nbytes(self, choice: Mapping[str, int]) -> int:
        """Count the bytes of weights that a model with this choice would store."""
        chosen = [forms[choice.get(module, 0)] for module, forms in self.weights.items()]
        return sum({number: size for each in (self._common_weights, *chosen) for number, size in each.items()}.values())

    def _merge_models(self, models: Sequence[ir.Model]) -> ir.Model:
        forms = list(map(snapshot, models))
        for form in forms:
            fill_in_dtypes(form)
        model = snapshot(forms[0])
        builder = _SwitchBuilder(model, self._contents)
        self._merge_graphs(builder, model.graph, [form.graph for form in forms], {})
        for form in forms:
            model.opset_imports.update(form.opset_imports)
        builder.finish()
        return model

    def _merge_graphs(
        self, builder: _SwitchBuilder, into: ir.Graph, forms: Sequence[ir.Graph], outer: Mapping[str, ir.Value]
    ) -> None:
        """Add a switch to `into` for each shared value that `forms` compute differently, in subgraphs too."""
        own, *form_values = (_find_meeting_points(graph) for graph in (into, *forms))
        shared = {name: value for name, value in own.items() if all(name in each for each in form_values)}
        scope = {**outer, **{name_of(value): value for value in into.inputs}, **shared}
        seen: set[ir.Node] = set()
        for name, value in shared.items():
            progress.report(f"pairing {name}")
            node = value.producer()
            ends = [each[name] for each in form_values]
            if node is not None and bodies_of(node):
                for body, *bodies in zip(*map(bodies_of, (node, *(end.producer() for end in ends))), strict=True):
                    if node not in seen:
                        self._merge_graphs(builder, body, bodies, scope)
                seen.add(node)
                continue
            computations = [self._trace_back(end, scope.keys()) for end in ends]
            if (index := self._register_switch(computations)) is not None:
                builder.switch(into, scope, ends, [computation.nodes for computation in computations], index)

    def _register_switch(self, computations: Sequence[_Computation]) -> int | None:
        """Record the weights, and return the index of the module's switch, or `None` if all forms are equal."""
        if len({computation.signature for computation in computations}) == 1:
            self._common_weights |= computations[0].weights
            return None
        # A layer that has absorbed its batch norm and its activation is known by its own module, and not by theirs.
        nodes = computations[0].nodes
        module = get_module_label(next((node for node in reversed(nodes) if node.op_type in LAYERS), nodes[-1]))
        for weights, computation in zip(
            self.weights.setdefault(module, [{} for _ in computations]), computations, strict=True
        ):
            weights |= computation.weights
        return list(self.weights).index(module)

    def _trace_back(self, end: ir.Value, shared_names: Set[str]) -> _Computation:
        """Walk back from `end` to the nearest shared values."""
        indices: dict[ir.Node, int] = {}
        steps: list[Hashable] = []
        weights = WeightSizes()

        def stored(tensor: ir.TensorProtocol) -> Hashable:
            weights[self._contents.number(tensor)] = tensor.nbytes
            return "tensor", self._contents.number(tensor)

        def describe_attribute(each: ir.Attr) -> Hashable:
            return each.name, stored(each.as_tensor()) if each.type == ir.AttributeType.TENSOR else repr(each.value)

        def visit(value: ir.Value | None) -> Hashable:
            if value is None:
                return None
            if (tensor := _get_constant(value)) is not None:
                return stored(tensor)
            if (node := value.producer()) is None or (value is not end and value.name in shared_names):
                return value.name, value.dtype
            if node not in indices:
                sources = tuple(map(visit, node.inputs))
                indices[node] = len(steps)
                steps.append(
                    (node.domain, node.op_type, sources, tuple(map(describe_attribute, node.attributes.values())))
                )
            return indices[node], value.index()

        last = visit(end)
        return _Computation(list(indices), (tuple(steps), last), weights)


def _align_opsets(forms: Sequence[Bundle]) -> list[Bundle]:
    """Convert the forms to the newest opset among them, since a step may have raised it, and a graph has only one."""
    opsets = [max(model.opset_imports.get("", 0) for model in form.values()) for form in forms]
    return [
        form if opset == max(opsets) else perform(convert_opset(max(opsets)), form).bundle
        for form, opset in zip(forms, opsets, strict=True)
    ]


def _find_meeting_points(graph: ir.Graph) -> dict[str, ir.Value]:
    """Collect the values at which forms may meet.

    Those computed from weights alone, such as a tied weight's transpose, are left out so that they can be
    constant-folded.
    """
    constants: set[ir.Value | None] = {None}
    for node in graph:
        if not bodies_of(node) and all(each in constants or _get_constant(each) is not None for each in node.inputs):
            constants.update(value for value in node.outputs if not value.is_graph_output())
    return {name_of(value): value for node in graph for value in node.outputs if value.name and value not in constants}
