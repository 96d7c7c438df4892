"""Give an encoder-decoder the merged layout after its export, and after any surgeries."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import DECODER, ENCODER
from nbtools.bundle.roles import Role
from nbtools.conversion.tracing.merging import CROSS, merge_decoder
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.lengths import list_measured_dims
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache.common import drop_input, find_values
from nbtools.surgery.perform import BundleEditor
from nbtools.targets.interface import count_positions, measure_dynamic_cache


def use_merged_decoder(editor: BundleEditor) -> None:
    """Move the cross-attention projections from the encoder into a branch of the decoder, whose cache is dynamic."""
    if editor.bundle.named(DECODER, Role.BRANCH):
        return
    with editor.editing(DECODER) as draft:
        count_positions(draft)
        _assume_no_padding(draft)
    with editor.editing(ENCODER, into=CROSS) as draft:
        _keep_only_projections(draft)
    with editor.editing(CROSS) as draft:
        _drop_encoder_inputs(draft)
    with editor.editing(ENCODER) as draft:
        projected = set(find_values(draft, Role.CROSS))
        draft.graph.outputs[:] = [value for value in draft.graph.outputs if value not in projected]
    editor.bundle = replace(merge_decoder(editor.bundle), cache=editor.bundle.cache)
    editor.notes.append(
        "The decoder is merged: it takes encoder_hidden_states and use_cache_branch, computes the cross-attention "
        "cache in its first step, and takes no mask or positions for its own tokens."
    )


def _assume_no_padding(draft: Draft) -> None:
    if (mask := draft.port(Role.MASK)) is not None:
        nodes = measure_dynamic_cache(draft)
        ones = nodes.op("Expand", [1], nodes.op("Concat", nodes.rows, nodes.total, axis=0))
        ones.type, ones.shape = mask.type, mask.shape
        drop_input(nodes, Role.MASK, ones)


def _keep_only_projections(draft: Draft) -> None:
    """Cut the encoder at its last hidden state, which becomes a new input."""
    nodes, encoded = AttentionBuilder(draft), draft.port(Role.ENCODED)
    if encoded is None:
        raise _cannot_cut_error()
    states = ir.val("encoder_hidden_states", encoded.dtype, encoded.shape)
    draft.graph.outputs[:] = list(find_values(draft, Role.CROSS))
    draft.graph.inputs.append(states)
    encoded.replace_all_uses_with(states)
    # After `to_float16`, the projections read the state from before it is cast for the output.
    if (cast := get_producer(encoded, "Cast")) and (inner := cast.inputs[0]) is not None:
        recast = nodes.op("Cast", states, to=inner.dtype)
        recast.type, recast.shape = inner.type, inner.shape
        inner.replace_all_uses_with(recast)
    # The reshapes take the batch size and the length from wherever the encoder first measured them.
    axes = {dim: axis for axis, dim in enumerate(dims_of(states) or []) if isinstance(dim, str)}
    for shape in list(draft.nodes("Shape")):
        dims = list_measured_dims(shape)
        if dims and all(dim in axes or isinstance(dim, int) for dim in dims):
            sizes = [
                nodes.op("Shape", states, start=axes[dim], end=axes[dim] + 1) if isinstance(dim, str) else [dim]
                for dim in dims
            ]
            shape.outputs[0].replace_all_uses_with(nodes.op("Concat", *sizes, axis=0))  # type: ignore[arg-type]


def _drop_encoder_inputs(draft: Draft) -> None:
    *old, states = draft.graph.inputs
    if any(value.uses() for value in old):
        raise _cannot_cut_error()
    draft.graph.inputs[:] = [states]


def _cannot_cut_error() -> Error:
    return Error(
        "This target needs a merged decoder, and the encoder's cross-attention keys do not follow from its last "
        "hidden state alone. Export the model with layout='merged'."
    )
