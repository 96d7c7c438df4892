"""Find the nodes that read a weight matrix, and rewrite each to read it in a quantized format."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.mapped_arrays import map_array
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.linear_layers import get_array, get_stored_matrix
from nbtools.graph.values import constant_of, name_of
from nbtools.graph.weights import Contents
from nbtools.surgery.draft import Draft
from nbtools.surgery.hand_edits.convert_opset import convert_opset
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.reuse import compute_once
from nbtools.surgery.quantization.selection import Selection, get_module_label

_PRODUCTS = ("MatMul", "Gemm", "FusedGemm")
_UNSUPPORTED = ("Conv", "ConvTranspose", "FusedConv", "FusedMatMul", "GemmFastGelu", "LSTM", "GRU", "Attention")
QUANTIZED = ("MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "GatherBlockQuantized")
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
    def matrix(self) -> np.ndarray:
        """The weight as (inputs, outputs)."""
        return self.array.T if self.is_transposed else self.array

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


class PackedWeights:
    """The quantized form of each distinct weight in each format, so that none is rounded twice.

    Attributes:
        notes: What the step has to say about how they were rounded.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._contents = Contents()
        self._tensors: dict[Hashable, dict[str, ir.Tensor]] = {}

    def identify(self, use: WeightUse) -> tuple[int, bool]:
        """Return a key that two uses share if they read equal weights in the same direction."""
        return self._contents.number(constant_of(use.weight) or ir.Tensor(use.array)), use.is_transposed

    def has(self, use: WeightUse, weight_format: WeightFormat) -> bool:
        return (self.identify(use), weight_format) in self._tensors

    def put(self, use: WeightUse, weight_format: WeightFormat, arrays: Mapping[str, np.ndarray]) -> None:
        tensors = {name: ir.Tensor(map_array(array)) for name, array in arrays.items()}
        self._tensors[self.identify(use), weight_format] = tensors

    def get(self, use: WeightUse, weight_format: WeightFormat) -> dict[str, ir.Tensor]:
        """Return what was put here, or else what the format itself packs."""
        if not self.has(use, weight_format):
            progress.report(f"rounding {get_module_label(use.node)}")
            self.put(use, weight_format, weight_format.pack(use))
        return self._tensors[self.identify(use), weight_format]


@dataclass(frozen=True)
class SharedWeight:
    """One weight, with every product that reads it, each beside the name of its graph."""

    products: Sequence[tuple[str, WeightUse]]
    is_tied: bool
    """Whether an embedding reads it too."""

    @property
    def use(self) -> WeightUse:
        return self.products[0][1]


def list_shared_weights(
    bundle: Bundle, packed: PackedWeights, is_wanted: Callable[[ir.Node], bool]
) -> list[SharedWeight]:
    """List the weights that some wanted product reads, and that can be quantized."""
    products: dict[Hashable, list[tuple[str, WeightUse]]] = {}
    looked_up = set()
    for part, use in list_weight_uses(bundle):
        if use.is_lookup:
            looked_up.add(packed.identify(use))
        elif not _explain_unquantizable(use):
            products.setdefault(packed.identify(use), []).append((part, use))
    return [
        SharedWeight(uses, key in looked_up)
        for key, uses in products.items()
        if any(is_wanted(use.node) for _, use in uses)
    ]


def list_weight_uses(bundle: Bundle) -> Iterator[tuple[str, WeightUse]]:
    """Yield each product with a float weight and each lookup in one, with the name of its graph."""
    for part, model in bundle.items():
        yield from ((part, use) for node in model.graph.all_nodes() if (use := match_weight_use(node)))


def require_opset(editor: BundleEditor, version: int, reason: str) -> None:
    """Raise an older file to the opset `version`, and say why."""
    if any(model.opset_imports.get("", version) < version for model in editor.bundle.values()):
        editor.require(convert_opset(version))
        editor.notes.append(f"The graph now has opset {version}, the first with {reason}.")


def require_quantized_operators(editor: BundleEditor) -> None:
    """Raise an older file that has a weight to quantize to the opset that the weight formats need."""
    if next(list_weight_uses(editor.bundle), None):
        require_opset(editor, _MIN_OPSET, "the quantized operators")


def quantize_bundle(
    editor: BundleEditor,
    excluded: Selection,
    choose_format: Callable[[ir.Node], WeightFormat],
    packed: PackedWeights | None = None,
) -> None:
    """Quantize every weight that is not excluded. Each is packed once for all its uses, in whichever graph."""
    require_quantized_operators(editor)
    packed = packed or compute_once("packed weights", PackedWeights)
    tied = {packed.identify(use): use.node for _, use in list_weight_uses(editor.bundle) if not use.is_lookup}
    for part in editor.bundle:
        with editor.editing(part) as draft:
            initializers: dict[Hashable, Initializers] = {}
            for use in _find_quantizable_uses(draft, excluded):
                # An embedding follows the product that it is tied to, or the file would hold the weight twice.
                leader = tied.get(packed.identify(use), use.node) if use.is_lookup else use.node
                if leader in excluded:
                    draft.skip(use.node, f"it shares its weight with {get_module_label(leader)}, which is excluded")
                    continue
                weight_format = choose_format(leader)
                key = packed.identify(use), weight_format
                if key not in initializers:
                    stem = name_of(use.weight)
                    tensors = packed.get(use, weight_format).items()
                    initializers[key] = {name: draft.constant(f"{stem}_{name}", tensor) for name, tensor in tensors}
                _rewrite(draft, use, weight_format, initializers[key])
            _remove_dead_subgraph_weights(draft)
            if not draft.matched and not draft.skipped:
                draft.skip(None, "it has no matrix product or embedding with a constant floating-point weight")


def match_weight_use(node: ir.Node) -> WeightUse | None:
    """Recognize a product with a constant float matrix, or a lookup in one."""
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
        if node.op_type in QUANTIZED:
            draft.skip(node, "it is already quantized")
        elif node.op_type in _UNSUPPORTED and constant_of(node.inputs[1]) is not None:
            draft.skip(node, f"only matrix products and embeddings are quantized, and this is a {node.op_type}")
        elif use := match_weight_use(node):
            if reason := "it is excluded" if node in excluded else _explain_unquantizable(use):
                draft.skip(node, reason)
            else:
                yield use


def _explain_unquantizable(use: WeightUse) -> str | None:
    attributes = use.node.attributes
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
