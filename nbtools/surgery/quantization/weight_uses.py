"""Find the nodes that read a weight matrix, and rewrite each to read it in a quantized format."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import get_array, get_stored_matrix
from nbtools.graph.values import constant_of, name_of
from nbtools.graph.weights import Contents
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.selection import Selection, get_module_label

_PRODUCTS = ("MatMul", "Gemm", "FusedGemm")
_UNSUPPORTED = ("Conv", "ConvTranspose", "FusedConv", "FusedMatMul", "GemmFastGelu", "LSTM", "GRU", "Attention")
_QUANTIZED = ("MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "GatherBlockQuantized")
_PLAIN_ACTIVATIONS = ("", "Relu", "Sigmoid", "Tanh")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# A smaller table, such as T5's position bias, saves nothing and is read by every layer.
_MIN_EMBEDDING_SIZE = 1025
_MIN_OPSET = 11


@dataclass(frozen=True)
class WeightUse:
    """A matrix product with a weight, or an embedding lookup in one."""

    node: ir.Node
    weight: ir.Value
    is_transposed: bool
    """Whether the weight is stored as (outputs, inputs). An embedding is, as a tied LM head reads it."""

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def array(self) -> np.ndarray:
        return get_array(self.weight)

    @property
    def operand(self) -> ir.Value | None:
        """The activations of a product, or the indices of a lookup."""
        return self.node.inputs[1 if self.is_lookup else 0]


Initializers = dict[str, ir.Value]


class WeightFormat(Hashable, Protocol):
    """A way to store a quantized weight, and the nodes that read it."""

    def pack(self, use: WeightUse) -> dict[str, np.ndarray]:
        """Quantize the weight, and return the arrays to store by the suffixes of their names."""

    def write_product(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        """Add the nodes that multiply the activations by the packed weight."""

    def write_lookup(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        """Add the nodes that gather rows of the packed weight, and dequantize them."""


def quantize_bundle(
    editor: BundleEditor, excluded: Selection, choose_format: Callable[[ir.Node], WeightFormat]
) -> None:
    """Quantize every weight that is not excluded. Each is packed once for all its uses, in whichever graph."""
    contents = Contents()

    def identify(use: WeightUse) -> int:
        return contents.number(constant_of(use.weight) or ir.Tensor(use.array))

    all_uses = (_match_weight_use(node) for model in editor.bundle.values() for node in model.graph.all_nodes())
    tied = {identify(use): use.node for use in all_uses if use and use.is_transposed and not use.is_lookup}
    packed: dict[Hashable, dict[str, ir.Tensor]] = {}
    for part in editor.bundle:
        with editor.editing(part) as draft:
            initializers: dict[Hashable, Initializers] = {}
            for use in _find_quantizable_uses(draft, excluded):
                # An embedding follows the product that it is tied to, or the file would hold the weight twice.
                leader = tied.get(identify(use), use.node) if use.is_lookup else use.node
                if leader in excluded:
                    draft.skip(use.node, f"it shares its weight with {get_module_label(leader)}, which is excluded")
                    continue
                weight_format = choose_format(leader)
                key = identify(use), use.is_transposed, weight_format
                if key not in packed:
                    packed[key] = {name: ir.Tensor(array) for name, array in weight_format.pack(use).items()}
                if key not in initializers:
                    stem = name_of(use.weight)
                    tensors = packed[key].items()
                    initializers[key] = {name: draft.constant(f"{stem}_{name}", tensor) for name, tensor in tensors}
                _rewrite(draft, use, weight_format, initializers[key])
            _remove_dead_subgraph_weights(draft)
            if not draft.matched and not draft.skipped:
                draft.skip(None, "it has no matrix product or embedding with a constant floating-point weight")


def _match_weight_use(node: ir.Node) -> WeightUse | None:
    is_lookup = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
    found = get_stored_matrix(node.inputs[0 if is_lookup else 1]) if is_lookup or node.op_type in _PRODUCTS else None
    if found is None or (tensor := constant_of(found[0])) is None or tensor.dtype not in _FLOATS or not tensor.size:
        return None
    weight, is_transposed = found
    if is_lookup:
        return None if is_transposed or tensor.size < _MIN_EMBEDDING_SIZE else WeightUse(node, weight, True)
    return WeightUse(node, weight, is_transposed ^ bool(node.attributes.get_int("transB", 0)))


def _find_quantizable_uses(draft: Draft, excluded: Selection) -> Iterator[WeightUse]:
    """Yield the uses that can be quantized, and record a skip for each of the others."""
    for node in draft.nodes():
        if node.op_type in _QUANTIZED:
            draft.skip(node, "it is already quantized")
        elif node.op_type in _UNSUPPORTED and constant_of(node.inputs[1]) is not None:
            draft.skip(node, f"only matrix products and embeddings are quantized, and this is a {node.op_type}")
        elif use := _match_weight_use(node):
            if reason := "it is excluded" if node in excluded else _explain_unquantizable(draft, use):
                draft.skip(node, reason)
            else:
                yield use


def _explain_unquantizable(draft: Draft, use: WeightUse) -> str | None:
    attributes = use.node.attributes
    if draft.opset < _MIN_OPSET:
        return f"the graph has opset {draft.opset}, and the quantized operators need {_MIN_OPSET}"
    if attributes.get_int("transA", 0) or any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return "its Gemm scales or transposes its input, which no quantized kernel does"
    if attributes.get_string("activation", "") not in _PLAIN_ACTIVATIONS:
        return "the activation in its FusedGemm has parameters"
    if not np.isfinite([use.array.min(), use.array.max()]).all():
        return "its weight holds NaN or infinity"
    return None


def _rewrite(draft: Draft, use: WeightUse, weight_format: WeightFormat, initializers: Initializers) -> None:
    """Replace the node with its quantized form, followed by the bias and activation that a `Gemm` had."""
    node = use.node
    result = (weight_format.write_lookup if use.is_lookup else weight_format.write_product)(draft, use, initializers)
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        result = draft.builder.op("Add", result, node.inputs[2], at=node)
    if activation := node.attributes.get_string("activation", ""):
        result = draft.builder.op(activation, result, at=node)
    draft.replace(node.outputs[0], result)
    draft.done()


def _remove_dead_subgraph_weights(draft: Draft) -> None:
    """Remove the unused weights of subgraphs, since the clean-up after a surgery covers only the main graph's."""
    for graph in draft.graph.subgraphs():
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                graph.remove(node, safe=True)
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]
