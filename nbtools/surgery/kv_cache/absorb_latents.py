"""Rewrite multi-head latent attention so that it attends to its cached latents directly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import Linear, match_linear
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.nodes import get_producer, shaped
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft


@dataclass(frozen=True)
class _LatentAttention:
    """An `Attention` whose keys are `concat(latents @ key_weight, rotated)`, and values `latents @ value_weight`."""

    node: ir.Node
    projection: Linear
    """It holds both weights, head by head."""
    latents: ir.Node
    """The `Concat` that appends to the cached latents."""
    rotated: ir.Node
    """The `Concat` that appends to the cached rotary keys."""


@define(promise="interface")
def absorb_latents(draft: Draft) -> None:
    """Let latent attention (DeepSeek-V3 and its kind) read its KV cache as it is.

    As exported, every step expands the whole cache into keys and values for each head. Here that matrix is applied to
    the new queries and results instead. What remains is attention with one key head, which `group_query_attention`
    and the cache layouts take. The kernels want keys and values of one size, so each of the two now holds the latent
    and the rotary key side by side: the cache takes twice the memory.
    """
    nodes = Lengths(draft)
    for node in draft.nodes("Attention"):
        if found := _match(node):
            _rewrite(found, nodes)
            draft.done()
    if not draft.matched:
        draft.skip(None, "it has no Attention node that expands its cache with a weight in floating point")


def _match(node: ir.Node) -> _LatentAttention | None:
    keys = None if node.domain or any(node.inputs[4:]) else get_producer(node.inputs[1], "Concat")
    if keys is None or len(keys.inputs) != 2 or keys.attributes.get_int("axis", 0) not in (-1, 3):
        return None
    split, repeat = get_producer(keys.inputs[0], "Split"), get_producer(keys.inputs[1], "Expand")
    if not split or not repeat or list(split.outputs) != [keys.inputs[0], node.inputs[2]]:
        return None
    transpose = get_producer(split.inputs[0], "Transpose")
    if not transpose or list(transpose.attributes.get_ints("perm", [])) != [0, 2, 1, 3]:
        return None
    reshape = get_producer(transpose.inputs[0], "Reshape")
    product = reshape and get_producer(reshape.inputs[0], "MatMul")
    projection = product and match_linear(product)
    if not projection or projection.bias:
        return None
    latents, rotated = _match_cache(projection.x), _match_cache(repeat.inputs[0])
    return _LatentAttention(node, projection, latents, rotated) if latents and rotated else None


def _match_cache(present: ir.Value | None) -> ir.Node | None:
    """Return the `Concat` that gives `present`, if it appends to a cache with one head."""
    concat = get_producer(present, "Concat")
    if not concat or not present or not present.is_graph_output() or len(concat.inputs) != 2:
        return None
    past = concat.inputs[0]
    return concat if past and past.is_graph_input() and (dims_of(past) or [])[1:2] == [1] else None


def _rewrite(found: _LatentAttention, nodes: Lengths) -> None:
    at, draft = found.node, nodes.draft
    query, result = at.inputs[0], at.outputs[0]
    assert query is not None
    rows, heads, length, key_size = dims_of(query) or []
    rank, rotary_size = (_get_head_size(each.outputs[0]) for each in (found.latents, found.rotated))
    assert isinstance(heads, int) and isinstance(key_size, int)
    plain_size, size = key_size - rotary_size, rank + rotary_size
    per_head = found.projection.matrix.reshape(rank, heads, -1).transpose(1, 0, 2)

    def multiply(value: ir.Value, matrices: np.ndarray, suffix: str) -> ir.Value:
        weight = draft.constant(f"{name_of(found.projection.weight)}.{suffix}", np.ascontiguousarray(matrices))
        return nodes.op("MatMul", value, weight, at=found.projection.product)

    split = draft.add("Split", [query, nodes.constant([plain_size, rotary_size])], beside=at, outputs=2, axis=-1)
    absorbed = multiply(split.outputs[0], per_head[..., :plain_size].transpose(0, 2, 1), "key")
    wide_query = nodes.op("Concat", absorbed, split.outputs[1], at=at, axis=-1)
    inputs = [shaped(wide_query, query, [rows, heads, length, size]), *_widen_cache(found, size, nodes), *at.inputs[3:]]
    attributes = {name: each.value for name, each in at.attributes.items()}
    attributes["scale"] = attributes.get("scale") or key_size**-0.5
    mixed = shaped(
        draft.add("Attention", inputs, beside=at, **attributes).outputs[0], query, [rows, heads, length, size]
    )
    latent = nodes.op("Slice", mixed, [0], [rank], [-1], at=at)
    draft.replace(result, multiply(latent, per_head[..., plain_size:], "value"))


def _widen_cache(found: _LatentAttention, size: int, nodes: Lengths) -> list[ir.Value]:
    """Append the new latents and rotary keys, side by side, to both entries. Return the two presents."""
    concats = found.latents, found.rotated
    new = nodes.op("Concat", *(each.inputs[1] for each in concats), at=found.node, axis=-1)
    rows, _, length, _ = dims_of(found.node.inputs[0] or new) or []
    shaped(new, found.latents.outputs[0], [rows, 1, length, size])
    for concat in concats:
        past, present = concat.inputs[0], concat.outputs[0]
        assert past is not None
        for entry in (past, present):
            shaped(entry, entry, [*(dims_of(entry) or [])[: LENGTH_AXIS + 1], size])
        concat.replace_input_with(1, new)
    return [each.outputs[0] for each in concats]


def _get_head_size(entry: ir.Value) -> int:
    size = (dims_of(entry) or [None])[-1]
    assert isinstance(size, int)
    return size
