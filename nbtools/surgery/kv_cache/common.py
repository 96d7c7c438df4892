"""What the surgeries that change the layout of the KV cache share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import onnx_ir as ir
from pydantic import Field

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.state import CacheLayout, CacheSpec
from nbtools.data.inputs import LONGEST_WITHOUT_TABLE
from nbtools.graph.provenance import module_of
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.nodes import AttentionBuilder
from nbtools.surgery.attention.reading import find_attention_sites
from nbtools.surgery.attention.site import GROUP_QUERY, Site, UnsupportedAttention
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.task_hooks import find_task

Size = Annotated[int, Field(ge=1)]

CAPACITY = "max_sequence_length"


class Refusal(Error):
    """The model's attention is such that its cache cannot take the layout that was asked for."""


def has_text_cache(editor: BundleEditor, advice: str = "") -> bool:
    """Whether the bundle is a text decoder with a KV cache. If it is not, the step is skipped with the reason."""
    bundle = editor.bundle
    if not any(bundle.named(part, Role.PAST) for part in bundle):
        editor.skip(f"it is no decoder with a cache{advice}")
        return False
    if not find_task(bundle).generates_text:
        editor.skip(f"its decoder generates audio, and only a text decoder's cache can take another layout{advice}")
        return False
    return True


def refuse_other_state(bundle: Bundle, surgery: str) -> None:
    """Raise a `Refusal` if the decoder has any state beside its KV cache."""
    if not bundle.cache.is_attention_only:
        raise Refusal(
            f"{surgery} cannot rewrite a decoder with convolution or recurrent state, or with an indexer's keys. Keep "
            "its dynamic cache."
        )


def find_cached_graphs(editor: BundleEditor, surgery: str) -> list[str]:
    """List the decoder graphs whose KV cache can take another layout. If there is none, the step says why."""
    if not has_text_cache(editor):
        return []
    bundle = editor.bundle
    refuse_other_state(bundle, surgery)
    parts = [part for part in bundle if bundle.named(part, Role.PAST)]
    if bundle.named(parts[0], Role.BRANCH):
        raise Error(
            f"{surgery} cannot change the cache of a merged decoder, where an If chooses it. Export without layout=."
        )
    return parts


def declare_layout(editor: BundleEditor, layout: CacheLayout, **sizes: int | None) -> None:
    """Record the layout that the graphs have been given. `sizes` are fields of `CacheSpec`; the rest are dynamic."""
    editor.bundle = replace(editor.bundle, cache=CacheSpec(editor.bundle.cache.states, layout, **sizes))


def refuse_static(bundle: Bundle, surgery: str) -> None:
    """Raise an `Error` if the cache is static, which no surgery can reverse."""
    if bundle.cache.layout == CacheLayout.STATIC:
        raise Error(f"{surgery} cannot follow static_cache, which has fixed every shape. Undo that step first.")


def is_fused(bundle: Bundle, part: str) -> bool:
    """Whether a fused kernel appends to the cache in every layer."""
    names = {name for name, port in bundle.named(part, Role.PRESENT).items() if port.entry in ("key", "value", None)}
    presents = (value for value in bundle[part].graph.outputs if value.name in names)
    return all((node := value.producer()) and node.domain for value in presents)


def has_group_query_cache(bundle: Bundle) -> bool:
    """Whether `GroupQueryAttention` appends to the decoder's cache in every layer."""
    names = bundle.named(bundle.decoder, Role.PRESENT)
    producers = [value.producer() for value in bundle[bundle.decoder].graph.outputs if value.name in names]
    return bool(producers) and all(node and node.op_type == GROUP_QUERY for node in producers)


def get_max_positions(bundle: Bundle) -> int:
    """Return how many positions `generate` allows."""
    spec = bundle.text_spec
    declared = spec.declared_positions or 0
    return declared if spec.has_position_table and declared else max(declared, LONGEST_WITHOUT_TABLE)


def check_max_length(bundle: Bundle, max_length: int | None) -> None:
    """Refuse a cache that is longer than any sequence of the model can be."""
    if max_length and max_length > (longest := get_max_positions(bundle)):
        raise Error(f"max_length={max_length} is more than the {longest} positions of this model. Lower it.")


def find_values(draft: Draft, *roles: Role) -> Iterator[ir.Value]:
    """Yield the graph's inputs and outputs that have one of `roles`."""
    ends = (*draft.graph.inputs, *draft.graph.outputs)
    return (value for value in ends if (port := draft.ports.get(name_of(value))) and port.role in roles)


def find_cached_sites(nodes: Lengths, surgery: str) -> list[Site]:
    """Find the self-attention of each layer. All layers have to get the same layout, so none may be missing."""
    found = list(find_attention_sites(nodes))
    sites = [site for _, site in found if isinstance(site, Site) and site.cache]
    if 2 * len(sites) == len(list(find_values(nodes.draft, Role.PAST))):
        return sites
    unread = next(((node, site) for node, site in found if isinstance(site, UnsupportedAttention)), None)
    if unread:
        raise cannot_rewrite_error(surgery, f"{module_of(unread[0])}: {unread[1]}")
    cause = "its cache does not go straight to its attention, as when to_float16() has put casts between them"
    raise cannot_rewrite_error(surgery, f"the {nodes.draft.part}: {cause}")


def cannot_rewrite_error(surgery: str, cause: str) -> Refusal:
    return Refusal(f"{surgery} cannot rewrite {cause}. Choose another cache layout, or undo any step behind this.")


@contextmanager
def refuse_if_unsupported(surgery: str, place: str) -> Iterator[None]:
    """Turn an attention that cannot be rewritten into an error for the whole surgery."""
    try:
        yield
    except UnsupportedAttention as unsupported:
        raise cannot_rewrite_error(surgery, f"{place}: {unsupported}") from None


def set_length(draft: Draft, role: Role, length: int | str) -> None:
    """Set the sequence axis in the declared shape of each input or output that has `role`."""
    axis = -1 if role == Role.INDIRECTION else -2
    for entry in find_values(draft, role):
        dims = dims_of(entry) or []
        dims[axis] = length
        entry.shape = ir.Shape(dims)


def set_capacity(draft: Draft, max_length: int | None) -> None:
    """Give all buffers `max_length` positions, or a dynamic axis if that is `None`."""
    for role in (Role.PAST, Role.PRESENT, Role.INDIRECTION):
        set_length(draft, role, max_length or CAPACITY)


def add_past_length(nodes: Lengths) -> None:
    """Add the input `past_sequence_length`, for every node that read the length from the cache's shape."""
    nodes.input("past_sequence_length", Port(Role.PAST_LENGTH), ir.DataType.INT32, [1])
    for role, length in ((Role.PAST, nodes.past), (Role.PRESENT, nodes.total)):
        for entry in list(find_values(nodes.draft, role)):
            nodes.stop_measuring(entry, length)


def drop_input(nodes: AttentionBuilder, role: Role, stand_in: ir.Value | None = None) -> None:
    """Remove the input that has `role`, if there is one. Its readers get `stand_in`, or else 0."""
    if (value := nodes.draft.port(role)) is not None:
        value.replace_all_uses_with(stand_in or nodes.constant(0))
        nodes.draft.graph.inputs.remove(value)
        nodes.draft.graph.initializers.pop(name_of(value), None)


def check_only_attention_reads(bundle: Bundle, part: str, surgery: str, *, may_share: bool = False) -> None:
    """Refuse a graph in which another node reads the cache. It would take a buffer's unfilled end for tokens.

    That includes the attention of a later layer that shares the keys and values, unless `may_share`.
    """
    graph, names = bundle[part].graph, bundle.named(part, Role.PAST, Role.PRESENT)
    for entry in (value for value in (*graph.inputs, *graph.outputs) if value.name in names):
        is_for_attention = may_share or entry.is_graph_input()
        others = (node for node in entry.consumers() if not (is_for_attention and "Attention" in node.op_type))
        if other := next(others, None):
            raise cannot_rewrite_error(
                surgery, f"the {part}: a {other.op_type} in {module_of(other) or 'it'} reads {entry.name} too"
            )
