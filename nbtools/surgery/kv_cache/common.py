"""What the surgeries that change the form of the cache share."""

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
from nbtools.surgery.attention.nodes import Nodes
from nbtools.surgery.attention.reading import attentions
from nbtools.surgery.attention.site import Site, Unfit
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.task_hooks import find_task

Size = Annotated[int, Field(ge=1)]

CAPACITY = "max_sequence_length"


class Refusal(Error):
    """The model's attention is such that its cache cannot take the form that was asked for."""


def has_text_cache(editor: BundleEditor, surgery: str, advice: str = "") -> bool:
    """Whether the bundle is a text decoder with a KV cache. If it is not, the step is skipped with the reason."""
    bundle = editor.bundle
    if not any(bundle.named(part, Role.PAST) for part in bundle):
        editor.skip(f"it is no decoder with a cache{advice}")
        return False
    if not find_task(bundle).generates_text:
        editor.skip(f"its decoder generates audio, and only a text decoder's cache can take another layout{advice}")
        return False
    if not bundle.cache.is_attention_only:
        raise Refusal(
            f"{surgery} cannot rewrite a decoder with convolution or recurrent state. Keep its dynamic cache."
        )
    return True


def find_cached_graphs(editor: BundleEditor, surgery: str) -> list[str]:
    """List the decoder graphs whose KV cache can take another layout. If there is none, the step says why."""
    if not has_text_cache(editor, surgery):
        return []
    bundle = editor.bundle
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
    names = bundle.named(part, Role.PRESENT)
    presents = (value for value in bundle[part].graph.outputs if value.name in names)
    return all((node := value.producer()) and node.domain for value in presents)


def longest_text(bundle: Bundle) -> int:
    """How many positions `generate` allows."""
    spec = bundle.text_spec
    declared = spec.declared_positions or 0
    return declared if spec.has_position_table and declared else max(declared, LONGEST_WITHOUT_TABLE)


def check_max_length(bundle: Bundle, max_length: int | None) -> None:
    if max_length and max_length > (longest := longest_text(bundle)):
        raise Error(f"max_length={max_length} is more than the {longest} positions of this model. Lower it.")


def entries(draft: Draft, *roles: Role) -> Iterator[ir.Value]:
    ends = (*draft.graph.inputs, *draft.graph.outputs)
    return (value for value in ends if (port := draft.ports.get(name_of(value))) and port.role in roles)


def cached_sites(nodes: Lengths, surgery: str) -> list[Site]:
    """The attention of each layer. A cache has one form for all its layers, so none may be missing."""
    found = list(attentions(nodes))
    sites = [site for _, site in found if isinstance(site, Site) and site.cache]
    if 2 * len(sites) == len(list(entries(nodes.draft, Role.PAST))):
        return sites
    unread = next(((node, site) for node, site in found if isinstance(site, Unfit)), None)
    if unread:
        raise refusal(surgery, f"{module_of(unread[0])}: {unread[1]}")
    cause = "its cache does not go straight to its attention, as when to_float16() has put casts between them"
    raise refusal(surgery, f"the {nodes.draft.part}: {cause}")


def refusal(surgery: str, cause: str) -> Refusal:
    return Refusal(f"{surgery} cannot rewrite {cause}. Choose another form of the cache, or undo any step behind this.")


@contextmanager
def refusing(surgery: str, place: str) -> Iterator[None]:
    try:
        yield
    except Unfit as unfit:
        raise refusal(surgery, f"{place}: {unfit}") from None


def set_length(draft: Draft, role: Role, length: int | str) -> None:
    axis = -1 if role == Role.INDIRECTION else -2
    for entry in entries(draft, role):
        dims = dims_of(entry) or []
        dims[axis] = length
        entry.shape = ir.Shape(dims)


def set_capacity(draft: Draft, max_length: int | None) -> None:
    for role in (Role.PAST, Role.PRESENT, Role.INDIRECTION):
        set_length(draft, role, max_length or CAPACITY)


def add_past_length(nodes: Lengths) -> None:
    """A buffer's shape tells its capacity, so what read the length from there gets it from a new input."""
    nodes.input("past_sequence_length", Port(Role.PAST_LENGTH), ir.DataType.INT32, [1])
    for role, length in ((Role.PAST, nodes.past), (Role.PRESENT, nodes.total)):
        for entry in list(entries(nodes.draft, role)):
            nodes.stop_measuring(entry, length)


def drop_input(nodes: Nodes, role: Role, stand_in: ir.Value | None = None) -> None:
    if (value := nodes.draft.port(role)) is not None:
        value.replace_all_uses_with(stand_in or nodes.constant(0))
        nodes.draft.graph.inputs.remove(value)
        nodes.draft.graph.initializers.pop(name_of(value), None)


def check_only_attention_reads(bundle: Bundle, part: str, surgery: str) -> None:
    """Anything else would take the unfilled end of a buffer for tokens."""
    graph, names = bundle[part].graph, bundle.named(part, Role.PAST, Role.PRESENT)
    for entry in (value for value in (*graph.inputs, *graph.outputs) if value.name in names):
        if other := next((node for node in entry.consumers() if "Attention" not in node.op_type), None):
            raise refusal(
                surgery, f"the {part}: a {other.op_type} in {module_of(other) or 'it'} reads {entry.name} too"
            )
