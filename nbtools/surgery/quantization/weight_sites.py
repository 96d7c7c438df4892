"""The places where a graph reads a weight matrix, and the walk that gives each its new form."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import array_of, stored_matrix
from nbtools.graph.values import constant_of, name_of
from nbtools.graph.weights import Contents
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.selection import Selection, label_of

_PRODUCTS = ("MatMul", "Gemm", "FusedGemm")
_UNSUPPORTED = ("Conv", "ConvTranspose", "FusedConv", "FusedMatMul", "GemmFastGelu", "LSTM", "GRU", "Attention")
_QUANTIZED = ("MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "GatherBlockQuantized")
_PLAIN_ACTIVATIONS = ("", "Relu", "Sigmoid", "Tanh")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# A smaller table, such as T5's position bias, saves nothing and is read by every layer.
_SMALLEST_TABLE = 1025
_OLDEST_OPSET = 11


@dataclass(frozen=True)
class Site:
    """A product with a weight, or a lookup of its rows."""

    node: ir.Node
    weight: ir.Value
    is_transposed: bool
    """Whether the weight is stored as (outputs, inputs). An embedding is, as its logits see it."""

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def stored(self) -> np.ndarray:
        return array_of(self.weight)

    @property
    def operand(self) -> ir.Value | None:
        """The activations of a product, or the indices of a lookup."""
        return self.node.inputs[self.is_lookup]


Stored = dict[str, ir.Value]


class Form(Hashable, Protocol):
    """A way to store a weight, and to read it again."""

    def pack(self, site: Site) -> dict[str, np.ndarray]: ...

    def product(self, draft: Draft, site: Site, stored: Stored) -> ir.Value: ...

    def lookup(self, draft: Draft, site: Site, stored: Stored) -> ir.Value: ...


def quantize(editor: BundleEditor, excluded: Selection, form_for: Callable[[ir.Node], Form]) -> None:
    """A weight is packed once for all its sites, in whichever part they lie."""
    contents = Contents()

    def number(site: Site) -> int:
        return contents.number(constant_of(site.weight) or ir.Tensor(site.stored))

    everywhere = (_site_at(node) for model in editor.bundle.values() for node in model.graph.all_nodes())
    tied = {number(site): site.node for site in everywhere if site and site.is_transposed and not site.is_lookup}
    packed: dict[Hashable, dict[str, ir.Tensor]] = {}
    for part in editor.bundle:
        with editor.editing(part) as draft:
            stored: dict[Hashable, Stored] = {}
            for site in _open_sites(draft, excluded):
                # An embedding follows the product that it is tied to, or the file would hold the weight twice.
                leader = tied.get(number(site), site.node) if site.is_lookup else site.node
                if leader in excluded:
                    draft.skip(site.node, f"it shares its weight with {label_of(leader)}, which is excluded")
                    continue
                form = form_for(leader)
                key = number(site), site.is_transposed, form
                if key not in packed:
                    packed[key] = {name: ir.Tensor(array) for name, array in form.pack(site).items()}
                if key not in stored:
                    stem = name_of(site.weight)
                    stored[key] = {name: draft.constant(f"{stem}_{name}", each) for name, each in packed[key].items()}
                _rewrite(draft, site, form, stored[key])
            _drop_unread_weights(draft)
            if not draft.matched and not draft.skipped:
                draft.skip(None, "it has no matrix product or embedding with a constant floating-point weight")


def _site_at(node: ir.Node) -> Site | None:
    is_lookup = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
    found = stored_matrix(node.inputs[not is_lookup]) if is_lookup or node.op_type in _PRODUCTS else None
    if found is None or (tensor := constant_of(found[0])) is None or tensor.dtype not in _FLOATS or not tensor.size:
        return None
    weight, is_transposed = found
    if is_lookup:
        return None if is_transposed or tensor.size < _SMALLEST_TABLE else Site(node, weight, True)
    return Site(node, weight, is_transposed ^ bool(node.attributes.get_int("transB", 0)))


def _open_sites(draft: Draft, excluded: Selection) -> Iterator[Site]:
    for node in draft.nodes():
        if node.op_type in _QUANTIZED:
            draft.skip(node, "it is already quantized")
        elif node.op_type in _UNSUPPORTED and constant_of(node.inputs[1]) is not None:
            draft.skip(node, f"only matrix products and embeddings are quantized, and this is a {node.op_type}")
        elif site := _site_at(node):
            if obstacle := "it is excluded" if node in excluded else _obstacle(draft, site):
                draft.skip(node, obstacle)
            else:
                yield site


def _obstacle(draft: Draft, site: Site) -> str | None:
    attributes = site.node.attributes
    if draft.opset < _OLDEST_OPSET:
        return f"the graph has opset {draft.opset}, and the quantized operators need {_OLDEST_OPSET}"
    if attributes.get_int("transA", 0) or any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return "its Gemm scales or transposes its input, which no quantized kernel does"
    if attributes.get_string("activation", "") not in _PLAIN_ACTIVATIONS:
        return "the activation in its FusedGemm has parameters"
    if not np.isfinite([site.stored.min(), site.stored.max()]).all():
        return "its weight holds NaN or infinity"
    return None


def _rewrite(draft: Draft, site: Site, form: Form, stored: Stored) -> None:
    node = site.node
    result = (form.lookup if site.is_lookup else form.product)(draft, site, stored)
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        result = draft.add("Add", [result, node.inputs[2]], beside=node).outputs[0]
    if activation := node.attributes.get_string("activation", ""):
        result = draft.add(activation, [result], beside=node).outputs[0]
    draft.replace(node.outputs[0], result)
    draft.done()


def _drop_unread_weights(draft: Draft) -> None:
    """The clean-up after a surgery sees to the main graph's weights only."""
    for graph in draft.graph.subgraphs():
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                graph.remove(node, safe=True)
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]
