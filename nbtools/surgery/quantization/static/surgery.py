"""The `quantize_static` surgery."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.linear_layers import get_array
from nbtools.graph.provenance import without_indices
from nbtools.graph.values import constant_of, name_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.fusions.fold_batch_norms import fold_into_layers
from nbtools.surgery.kv_cache.split_prefill import PREFILL
from nbtools.surgery.parameters import Calibration
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.reuse import compute_once, prepare_calibration
from nbtools.surgery.quantization.selection import Paths, Selection, get_module_label
from nbtools.surgery.quantization.static.histograms import Grid, Histograms, measure_histograms
from nbtools.surgery.quantization.static.node_units import LAYERS, NodeUnit, find_weight, link_layers, match_layer
from nbtools.surgery.quantization.static.qdq_writer import QdqWriter
from nbtools.surgery.quantization.weight_uses import QUANTIZED, match_weight_use, require_opset

_FIRST_OPSET_WITH_AXIS = 13
# An activation has outliers if its usual values would span fewer steps of the 8-bit grid. A convolution's errors
# average out over the positions of an image, where those of a matrix product change a token.
_MIN_STEPS, _MIN_STEPS_AT_MATRICES = 3, 10
# A graph's output gets a range this much wider than what was seen, or the most confident scores would be cut off.
_OUTPUT_HEADROOM = 1.5
_MAX_LISTED_MODULES = 6
_UNSUPPORTED = ("FusedConv", "FusedGemm", "FusedMatMul", "GemmFastGelu", "LSTM", "GRU", "RNN", "Attention")


@define_whole("lossy")
def quantize_static(
    editor: BundleEditor,
    calibration: Calibration,
    exclude: Paths = None,
    weights_only: Paths = None,
    hold_out: bool = False,
) -> None:
    """Quantize the convolutions and matrices to int8 in QDQ form, with ranges measured on your data.

    Batch norms are folded first. Weights become int8 with a scale for each output channel, biases int32, and
    activations uint8 with one fixed scale each. The adds, poolings and concatenations between layers are quantized too,
    so that a CPU or an NPU stays in integers from one layer to the next. No sum saturates on a CPU without VNNI.

    An activation with outliers far beyond its usual values, as in transformers, stays in floating point, and so do a
    text generator's logits. The step's notes name them. The layers around them still store int8 weights.

    Args:
        calibration: Some dozens of examples like those that the model will get, or the path of a file or a folder.
            They are never stored.
        exclude: Module paths or patterns, such as `"classifier"` or `"*.mlp"`, to leave in floating point. With `[]`,
            nothing stays in floating point, whatever its outliers.
        weights_only: Module paths or patterns that store int8 weights, and compute in floating point.
        hold_out: Leave every fifth example unused, as `s.quantize` does to check its result on them.
    """
    before = editor.bundle
    require_opset(editor, _FIRST_OPSET_WITH_AXIS, "a scale for each channel")
    selections = Selection("exclude", exclude, editor.bundle), Selection("weights_only", weights_only, editor.bundle)
    choices = {part: _fold(editor, part, *selections) for part in before}
    folded, editor.matched, editor.skipped = editor.matched, 0, []
    # Histograms are kept by name, and a search measures a renamed model under its exported names.
    names = [value.name for model in before.values() for value in (*model.graph.inputs, *model.graph.outputs)]
    measurement = compute_once(
        f"histograms of {names}", partial(_measure_activations, editor.bundle, calibration, hold_out)
    )
    for part in before:
        with editor.editing(part) as draft:
            editor.notes += _quantize_graph(draft, choices[part], measurement.histograms[part], exclude != [])
    if not editor.matched:
        editor.bundle, editor.notes = before, []
        return
    editor.notes.insert(0, f"The ranges were measured on {measurement.description}.")
    if folded:
        editor.notes.append(f"Batch norms and separate biases were folded first, in {format_count(folded, 'place')}.")


@dataclass(frozen=True)
class _Choices:
    """The nodes that the user has named, each by its first output."""

    excluded: set[str]
    weights_only: set[str]

    def is_excluded(self, node: ir.Node) -> bool:
        return node.outputs[0].name in self.excluded

    def allows_integers(self, unit: NodeUnit) -> bool:
        return not self.is_excluded(unit.node) and unit.node.outputs[0].name not in self.weights_only


def _fold(editor: BundleEditor, part: str, excluded: Selection, weights_only: Selection) -> _Choices:
    """Fold the batch norms of one graph, and find the selected nodes in the result. A norm stands for its layer."""
    graph = editor.bundle[part].graph
    with editor.editing(part) as draft:
        originals = dict(zip(draft.graph.all_nodes(), graph.all_nodes(), strict=True))
        originals |= {layer: originals[fused] for fused, layer in _unfuse_relus(draft)}
        absorbed = fold_into_layers(draft, with_biases=True)

    def find_names(selection: Selection) -> set[str]:
        return {
            name_of(node.outputs[0])
            for node in draft.graph.all_nodes()
            if any(originals.get(each, each) in selection for each in (node, *absorbed.get(node, ())))
        }

    return _Choices(find_names(excluded), find_names(weights_only))


def _unfuse_relus(draft: Draft) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Split each `FusedGemm` and `FusedConv` into a layer and a `Relu`, and yield it with that layer."""
    for node in draft.nodes("FusedGemm", "FusedConv"):
        if node.attributes.get_string("activation") == "Relu" and not any(node.inputs[3:]):
            layer = draft.add(node.op_type.removeprefix("Fused"), node.inputs[:3], beside=node)
            layer.attributes.update({name: each for name, each in node.attributes.items() if "activation" not in name})
            layer.name, node.name = node.name, layer.name
            draft.replace(node.outputs[0], draft.builder.op("Relu", layer.outputs[0], at=layer))
            yield node, layer


@dataclass(frozen=True)
class _Measurement:
    histograms: dict[str, Histograms]
    description: str


def _measure_activations(folded: Bundle, examples: Calibration, hold_out: bool) -> _Measurement:
    watched = {part: _list_candidates(model.graph) for part, model in folded.items()}
    if not any(watched.values()):
        return _Measurement({part: {} for part in folded}, "no data, since only embeddings were found")
    data = prepare_calibration(folded, examples, hold_out)
    histograms = measure_histograms(folded, data, watched)
    if PREFILL in histograms:
        # The decoder sees only one token of each example, which would give it ranges that are far too narrow.
        histograms[folded.decoder] |= histograms[PREFILL]
    return _Measurement(histograms, data.description)


def _list_candidates(graph: ir.Graph) -> dict[str, set[int]]:
    """Name the activations that could be quantized, each with the axes that layers read as its channels."""
    weights = ((node, find_weight(node)) for node in graph)
    layers = [match_layer(node, weight) for node, weight in weights if weight]
    units = link_layers(graph, layers, lambda unit: True, lambda value: True)
    values = (value for unit in units for value in (*unit.inputs, *unit.outputs) if constant_of(value) is None)
    axes: dict[str, set[int]] = {name_of(value): set() for value in values}
    for unit in layers:
        axes.get(name_of(unit.inputs[0]), set()).add(unit.channel_axis)
    return axes


@dataclass(frozen=True)
class _Ranges:
    """Decides from one graph's histograms which activations fit into 8 bits, and on what grid."""

    histograms: Histograms
    logits: set[str]
    at_matrices: set[str]
    is_sparing: bool

    def is_measured(self, value: ir.Value) -> bool:
        return value.name in self.histograms and self.histograms[name_of(value)].is_finite

    def fits(self, value: ir.Value) -> bool:
        if not self.is_measured(value):
            return False
        fewest = _MIN_STEPS_AT_MATRICES if value.name in self.at_matrices else _MIN_STEPS
        has_outliers = self.histograms[name_of(value)].count_typical_steps() < fewest
        return not (self.is_sparing and (has_outliers or value.name in self.logits))

    def choose_grids(self, units: list[NodeUnit]) -> dict[str, Grid]:
        grids: dict[str, Grid] = {}
        for unit in units:
            for value in unit.inputs:
                if value.name not in grids and constant_of(value) is None:
                    grids[name_of(value)] = self._choose_grid(value)
            for value in unit.outputs:
                if unit.keeps_grid:
                    grids[name_of(value)] = grids[name_of(unit.inputs[0])]
                elif self.fits(value):
                    grids[name_of(value)] = self._choose_grid(value, unit.ceiling)
        return grids

    def compute_input_means(self, layers: list[NodeUnit]) -> dict[ir.Node, np.ndarray]:
        """A transposed convolution is left out, since neighbouring outputs use different parts of its weight."""
        return {
            unit.node: self.histograms[name_of(unit.inputs[0])].compute_channel_means(unit.channel_axis)
            for unit in layers
            if unit.has_integer_kernel and unit.node.op_type != "ConvTranspose" and self.is_measured(unit.inputs[0])
        }

    def _choose_grid(self, value: ir.Value, ceiling: float = np.inf) -> Grid:
        histogram = self.histograms[name_of(value)]
        if value.is_graph_output():
            low, high = _OUTPUT_HEADROOM * histogram.low, _OUTPUT_HEADROOM * histogram.high
        else:
            low, high = histogram.choose_range()
        return Grid.covering(low, min(high, ceiling))


def _quantize_graph(draft: Draft, choices: _Choices, histograms: Histograms, is_sparing: bool) -> list[str]:
    """Rewrite one graph, and return the notes on what stayed in floating point."""
    layers, float_layers = [], []
    for node in draft.nodes():
        if weight := find_weight(node):
            unit = match_layer(node, weight)
            if reason := "it is excluded" if choices.is_excluded(node) else _explain_unquantizable(draft, unit):
                draft.skip(node, reason)
                float_layers.append(unit)
            else:
                layers.append(unit)
        elif reason := _explain_other_node(node):
            draft.skip(node, reason)
    lookups = list(_find_lookups(draft, choices, float_layers))
    at_matrices = {name_of(each) for unit in layers if unit.channel_axis == -1 for each in unit.inputs + unit.outputs}
    ranges = _Ranges(histograms, set(draft.bundle.named(draft.part, Role.LOGITS)), at_matrices, is_sparing)
    allowed = [unit for unit in layers if choices.allows_integers(unit)]
    integer = [unit for unit in allowed if unit.has_integer_kernel and ranges.fits(unit.inputs[0])]
    units = link_layers(draft.graph, integer, choices.allows_integers, ranges.fits)
    grids = ranges.choose_grids(units)
    notes = list(_describe_spared(draft.part, allowed, integer, ranges))
    writer = QdqWriter(draft, grids, ranges.compute_input_means(layers))
    for unit in units:
        writer.write_unit(unit)
    for unit in layers:
        if unit not in integer:
            writer.write_weights_only(unit)
    for unit in (*float_layers, *layers):
        if unit not in integer and unit.node.graph is draft.graph:
            writer.guard_float_layer(unit.node)
    for gather, table in lookups:
        writer.write_lookup(gather, table)
    draft.matched += len(layers) + len(lookups)
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no convolution, matrix product or embedding with a constant floating-point weight")
    return notes


def _explain_unquantizable(draft: Draft, unit: NodeUnit) -> str | None:
    assert unit.weight is not None
    parameters = [get_array(value) for value in (unit.weight.value, unit.bias) if value and constant_of(value)]
    if unit.node.graph is not draft.graph:
        return "it is inside an If or a Loop, where activations cannot be measured"
    if parameters[0].dtype != np.float32:
        return f"its weight is {parameters[0].dtype}, and static quantization starts from float32"
    if not all(each.size and np.isfinite([each.min(), each.max()]).all() for each in parameters):
        return "its weight or its bias is empty, or holds NaN or infinity"
    return None


def _explain_other_node(node: ir.Node) -> str | None:
    """Say why a node that has a weight is no layer to quantize."""
    weight = node.inputs[1] if len(node.inputs) > 1 else None
    maker = weight.producer() if weight else None
    if node.op_type in QUANTIZED or (node.op_type in LAYERS and maker and maker.op_type == "DequantizeLinear"):
        return "it is already quantized"
    if node.op_type in _UNSUPPORTED and constant_of(weight) is not None:
        return f"a {node.op_type} has no QDQ form"
    if node.op_type in ("Conv", "ConvTranspose"):
        return "its weight is computed, and not stored"
    return None


def _find_lookups(draft: Draft, choices: _Choices, float_layers: list[NodeUnit]) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Yield each embedding lookup to quantize, with its table."""
    kept = {unit.weight.value: unit.node for unit in float_layers if unit.weight}
    for node in draft.nodes("Gather"):
        use = match_weight_use(node)
        if use is None or use.array.dtype != np.float32 or not np.isfinite([use.array.min(), use.array.max()]).all():
            continue
        if choices.is_excluded(node):
            draft.skip(node, "it is excluded")
        elif use.weight in kept:
            draft.skip(node, f"it shares its weight with {get_module_label(kept[use.weight])}, which stays as it is")
        else:
            yield node, use.weight


def _describe_spared(part: str, allowed: list[NodeUnit], integer: list[NodeUnit], ranges: _Ranges) -> Iterator[str]:
    """Yield a note for each reason for which activations stayed in floating point, though the user did not ask."""
    others = [unit for unit in allowed if unit not in integer]
    computing = "store int8 weights and compute in floating point, because"
    unrounded = [unit for unit in integer if not ranges.fits(unit.outputs[0])]
    reasons = {
        f"{computing} their inputs have outliers that 8 bits cannot hold": [
            unit for unit in others if unit.has_integer_kernel and ranges.is_measured(unit.inputs[0])
        ],
        f"{computing} the calibration data gave their inputs no finite range": [
            unit for unit in others if unit.has_integer_kernel and not ranges.is_measured(unit.inputs[0])
        ],
        f"{computing} no integer Gemm has their factors or their kind of bias": [
            unit for unit in others if not unit.has_integer_kernel
        ],
        "give their outputs in floating point, because those are logits or have outliers": unrounded,
    }
    for reason, units in reasons.items():
        if names := list(dict.fromkeys(get_module_label(unit.node) for unit in units)):
            shown = names if len(names) <= _MAX_LISTED_MODULES else list(dict.fromkeys(map(without_indices, names)))
            yield f"In the {part}, {len(units)} of {len(allowed)} layers {reason}: {', '.join(shown)}."
