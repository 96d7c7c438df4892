"""The checks and edits that the targets share for a decoder that reads images or audio."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import MediaSpec
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.attention.lengths import Lengths, list_measured_dims
from nbtools.surgery.builder import annotate_value
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache.common import drop_input
from nbtools.surgery.perform import BundleEditor
from nbtools.targets.target import Target, read_config

EXAMPLE_QUESTION = "What is in this picture?"

# Its token types are 1 at the placeholders and 0 elsewhere. PaliGemma's, for one, mark the whole prompt.
_TYPES_MARK_PLACEHOLDERS = ("gemma3",)


def check_media_graphs(target: Target, bundle: Bundle) -> None:
    """Refuse a decoder that needs more from its images than other programs pass on."""
    remedy = "Save it for the default target."
    if bundle.named(bundle.decoder, Role.LAYER_EMBEDDINGS):
        raise target.refuse("nothing there feeds its input 'layer_embeds'", remedy)
    types = bundle.named(bundle.decoder, Role.TOKEN_TYPES)
    if types and read_config(bundle, "config.json").get("model_type") not in _TYPES_MARK_PLACEHOLDERS:
        raise target.refuse(f"nothing there feeds its input {min(types)!r}", remedy)


def takes_several_items(bundle: Bundle, media: MediaSpec) -> bool:
    """Whether one run of the encoder takes several images or recordings."""
    part = bundle.part_with(Role.MEDIA)
    (values,) = (each for each in bundle[part].graph.inputs if each.name in bundle.named(part, Role.MEDIA))
    return media.layout == "tiles" or (media.layout == "whole" and (dims_of(values) or [1])[0] != 1)


def pass_token_types_in_embeddings(editor: BundleEditor, media: MediaSpec) -> None:
    """Carry the token types as one more feature of the embeddings, which are all that other programs pass on.

    Without them an image's tokens would not see each other. Those in the cache no longer matter, and count as text.
    """
    if not editor.bundle.named(editor.bundle.decoder, Role.TOKEN_TYPES):
        return
    with editor.editing(editor.bundle.part_with(Role.EMBEDDINGS)) as draft:
        _append_token_types(draft, media.token_id)
    with editor.editing(editor.bundle.decoder) as draft:
        _split_off_token_types(draft)
    editor.notes.append("inputs_embeds has one more feature, the token type, and the decoder takes no token_type_ids.")


def _append_token_types(draft: Draft, token_id: int) -> None:
    nodes, embeddings = Lengths(draft), draft.port(Role.EMBEDDINGS)
    assert embeddings is not None
    *leading, width = dims_of(embeddings) or []
    assert isinstance(width, int)
    types = nodes.op("Cast", nodes.op("Equal", draft.port(Role.TOKENS), token_id), to=embeddings.dtype)
    wider = nodes.op("Concat", embeddings, nodes.op("Unsqueeze", types, [2]), axis=2)
    annotate_value(wider, embeddings.dtype, [*leading, width + 1])
    wider.name, embeddings.name = embeddings.name, wider.name
    draft.graph.outputs[draft.graph.outputs.index(embeddings)] = wider


def _split_off_token_types(draft: Draft) -> None:
    nodes, embeddings, types = Lengths(draft), draft.port(Role.TOKENS), draft.port(Role.TOKEN_TYPES)
    assert embeddings is not None and types is not None
    *leading, width = dims_of(embeddings) or []
    assert isinstance(width, int)
    # The batch size and the length may still be read from the input itself.
    readers = [use for use in embeddings.uses() if width in list_measured_dims(use.node) or use.node.op_type != "Shape"]
    plain = annotate_value(nodes.op("Slice", embeddings, [0], [width], [2]), embeddings.dtype, [*leading, width])
    for reader in readers:
        reader.node.replace_input_with(reader.idx, plain)
    embeddings.shape = ir.Shape([*leading, width + 1])
    new = nodes.op("Cast", nodes.op("Gather", embeddings, width, axis=2), to=types.dtype)
    past = nodes.op("Sub", nodes.op("Shape", draft.port(Role.MASK), start=1), nodes.new)
    padded = nodes.op("Pad", new, nodes.op("Concat", [0], past, [0, 0], axis=0))
    drop_input(nodes, Role.TOKEN_TYPES, annotate_value(padded, types.dtype, dims_of(types)))


def make_features_optional(editor: BundleEditor, media: MediaSpec) -> None:
    """Let the embedding graph run on token ids alone, for a program that puts the features in their places itself."""
    with editor.editing(editor.bundle.part_with(Role.EMBEDDINGS)) as draft:
        features = draft.port(Role.MEDIA_FEATURES)
        assert features is not None and features.dtype is not None
        # An initializer that is also an input is that input's default.
        empty = np.zeros((0, media.feature_size), features.dtype.numpy())
        features.const_value = ir.Tensor(empty, name=features.name)
        draft.graph.initializers[name_of(features)] = features
    editor.notes.append(f"The embedding graph's {features.name} is optional.")
