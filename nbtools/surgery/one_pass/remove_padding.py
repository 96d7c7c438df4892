"""The `remove_padding` surgery. The graph shows what can be packed, and a run shows whether anything reads padding."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.packing import find_positions
from nbtools.graph.analysis.randomness import is_random
from nbtools.graph.analysis.token_wise import LINEAR_LAYERS, TokenAxes
from nbtools.graph.provenance import module_of
from nbtools.graph.renames import original_names
from nbtools.graph.tidy import tidy
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.graph.weights import list_reads
from nbtools.surgery.attention.lengths import list_measured_dims
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft, Skip
from nbtools.surgery.one_pass.packing import Packer, TokenSizes
from nbtools.surgery.one_pass.padding_probe import PaddingNeeded, find_changed_outputs
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import fill_in_shapes
from nbtools.surgery.task_hooks import find_task

_FIRST_OPSET = 18
_GATHERS = ("Gather", "GatherND", "GatherElements")
# What these read depends on the numbers, so a few runs prove nothing about it.
_DATA_DEPENDENT = (
    "If",
    "Loop",
    "Scan",
    "NonZero",
    "Compress",
    "TopK",
    "ArgMax",
    "ArgMin",
    "Unique",
    "DynamicQuantizeLinear",
)


@define_whole("exact")
def remove_padding(editor: BundleEditor) -> None:
    """Compute only the real tokens of a padded batch, in a model of one pass that reads text.

    The graph gathers the tokens that the attention mask keeps into one long row. The linear layers, norms and
    activations run on that, and only attention sees the padded batch. Any mask will do. The inputs stay as they are,
    and all new nodes are standard ONNX.

    An output with a vector for each token, such as `last_hidden_state`, then holds zeros at the padded positions, and
    the step's notes name it. Nothing else changes: the step runs the graph before and after on padded batches, and
    leaves alone a model that reads its padding, as an unmasked mean or a convolution over the sequence does. A model
    with one score for each position, as in question answering, is left alone too, since a zero could be the best.
    """
    if not find_task(editor.bundle).is_single_pass:
        editor.skip("it is no exported model of one pass")
        return
    for part in editor.bundle:
        try:
            mask_name = _find_mask(editor.bundle, part)
            with editor.editing(part) as draft:
                zeroed = _pack_graph(draft, mask_name)
        except PaddingNeeded as reason:
            editor.skipped.append(Skip(part, "", str(reason), is_whole_graph=True))
            continue
        if zeroed:
            editor.notes.append(
                f"The padded positions of {' and '.join(zeroed)} now hold zeros, where PyTorch has numbers that belong "
                "to no token. Mask them before you pool, or undo remove_padding."
            )


def _find_mask(bundle: Bundle, part: str) -> str:
    """Name the input that marks the padding among the graph's tokens."""
    model, specs = bundle[part], bundle.forward_spec.inputs
    if find_positions(model.graph):
        raise PaddingNeeded("its padding is removed already")
    if model.opset_imports[""] < _FIRST_OPSET:
        raise PaddingNeeded(f"its opset is below {_FIRST_OPSET}; remove the padding before you convert it")
    originals = original_names(model)
    inputs = {value: specs.get(originals.get(name_of(value), name_of(value))) for value in model.graph.inputs}
    token_shapes = [spec.shape for spec in inputs.values() if spec and spec.kind == "ids" and len(spec.shape) == 2]
    mask = next((value for value, spec in inputs.items() if spec and spec.kind == "mask"), None)
    if mask is None or (spec := inputs[mask]) is None or spec.shape not in token_shapes:
        raise PaddingNeeded("it takes no token ids with an attention mask")
    if not all(isinstance(size, str) for size in dims_of(mask) or [0]):
        raise PaddingNeeded("its shapes are fixed, and the number of real tokens varies")
    return name_of(mask)


def _pack_graph(draft: Draft, mask_name: str) -> list[str]:
    """Rewrite the graph, and return the names of the outputs that now have zeros at the padding."""
    mask = next(value for value in draft.graph.inputs if value.name == mask_name)
    fill_in_shapes(draft)
    sizes = TokenSizes(draft, mask)
    _detach_shapes(sizes)
    nodes = _choose_nodes(draft.graph, mask, sizes.axes)
    packer = Packer(draft, mask, _find_picks(draft.graph, nodes, sizes.axes))
    packer.pack_nodes(nodes)
    tidy(draft.model)
    changed = find_changed_outputs(draft, mask)
    for output in [value for value in draft.graph.outputs if value.name in changed]:
        packer.zero_padding(output)
    draft.matched += sum(node.op_type in LINEAR_LAYERS for node in nodes)
    return changed


def _detach_shapes(sizes: TokenSizes) -> None:
    """Compute from the mask each shape that is read from an activation, which may be packed or not yet known."""
    for node in [node for node in sizes.graph if node.op_type == "Shape"]:
        source, dims = node.inputs[0], list_measured_dims(node)
        if source and source.producer() and sizes.can_compute_shape(dims) and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(sizes.compute_shape(dims))
    tidy(sizes.draft.model)


def _choose_nodes(graph: ir.Graph, mask: ir.Value, axes: TokenAxes) -> set[ir.Node]:
    """Find the linear layers over tokens, and all token-wise nodes that are connected to one through others.

    A node that applies the mask stays on the padded batch, because its readers count on what it puts at the padding.
    """
    activations = _find_downstream(graph, (node for node in graph if _reads_weight(node)))
    masks = {mask, *_find_downstream(graph, mask.consumers())} - activations
    candidates = {
        node
        for node in graph
        if (indices := axes.find_token_inputs(node))
        and masks.isdisjoint(node.inputs[index] for index in indices)
        and all(value.dtype and value.dtype.is_floating_point() for value in node.outputs if name_of(value))
    }
    reached = [node for node in graph if node in candidates and node.op_type in LINEAR_LAYERS]
    if not reached:
        raise PaddingNeeded("it has no float linear layer over the tokens; remove the padding before you quantize")
    chosen = set(reached)
    for node in reached:
        reached += (new := {*node.predecessors(), *node.successors()} & candidates - chosen)
        chosen |= new
    return chosen


def _reads_weight(node: ir.Node) -> bool:
    tensors = (constant_of(value) for value in node.inputs)
    return any(tensor is not None and len(tensor.shape) > 1 and tensor.size > 1 for tensor in tensors)


def _find_downstream(graph: ir.Graph, starts: Iterable[ir.Node]) -> set[ir.Value]:
    """Collect the results of `starts`, and all values whose numbers depend on them."""
    first, found = set(starts), set[ir.Value]()
    for node in graph:
        if node.op_type not in ("Shape", "Size") and (node in first or not found.isdisjoint(list_reads(node))):
            found.update(node.outputs)
    return found


def _find_picks(graph: ir.Graph, packed: Collection[ir.Node], axes: TokenAxes) -> list[ir.Node]:
    """Find the nodes that gather single tokens, such as the first or the last of each row."""
    activations, picks = _find_downstream(graph, packed), []
    for node in (node for node in graph if node not in packed and not activations.isdisjoint(list_reads(node))):
        is_gather = node.op_type in _GATHERS
        if node.op_type in _DATA_DEPENDENT or is_random(node) or (is_gather and node.inputs[1] in activations):
            place = module_of(node) or "the top module"
            raise PaddingNeeded(f"whether the {node.op_type} in {place} reads the padding may depend on the input")
        if is_gather and axes.count_leading(node.inputs[0]) == 2 and not axes.count_leading(node.outputs[0]):
            picks.append(node)
    return picks
