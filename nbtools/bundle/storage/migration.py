"""Complete a bundle from a folder whose manifest has no `cache` key, as the first release saved them.

This is the only code that infers the layout of a cache from the graphs.
"""

from __future__ import annotations

import re
from dataclasses import replace

import onnx_ir as ir

from nbtools.bundle.bundle import DECODER, ENCODER, Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.state import CacheLayout
from nbtools.graph.renames import original_names
from nbtools.graph.values import name_of

# An indirect cache also has the input of a shared one, so the order matters.
_LAYOUTS = {
    Role.CACHE_POSITIONS: CacheLayout.STATIC,
    Role.INDIRECTION: CacheLayout.INDIRECT,
    Role.PAST_LENGTH: CacheLayout.SHARED,
}
_AUDIO_ROLES = {
    "input_ids": Role.ENCODER_INPUT,
    "attention_mask": Role.ENCODER_MASK,
    "decoder_attention_mask": Role.MASK,
}
_AUDIO_STATE = re.compile(r"(past_key_values|present)\.(\d{1,6})\.(encoder|decoder)\.(key|value)")


def infer_cache(bundle: Bundle) -> Bundle:
    """Return `bundle` with the layout and the sizes of its cache, as the decoder's inputs show them."""
    for part in bundle:
        layout = next((layout for role, layout in _LAYOUTS.items() if bundle.named(part, role)), None)
        if layout is not None:
            cache = replace(
                bundle.cache,
                layout=layout,
                slots=bundle.find_fixed_size(part, Role.CACHE_POSITIONS, 0),
                max_length=bundle.find_fixed_size(part, Role.PAST, -2),
                encoder_max_length=bundle.find_fixed_size(part, Role.ENCODER_MASK, 1),
            )
            return replace(bundle, cache=cache)
    return bundle


def infer_audio_roles(bundle: Bundle) -> Bundle:
    """Give the encoder and decoder of a text-to-audio model their roles, by the names that they were exported with."""
    ports = {part: _infer_audio_ports(model) for part, model in bundle.items() if part in (ENCODER, DECODER)}
    return replace(bundle, ports={**bundle.ports, **ports})


def _infer_audio_ports(model: ir.Model) -> dict[str, Port]:
    originals = original_names(model)
    ports = {}
    for name in map(name_of, (*model.graph.inputs, *model.graph.outputs)):
        original = originals.get(name, name)
        if original in _AUDIO_ROLES:
            ports[name] = Port(_AUDIO_ROLES[original])
        elif match := _AUDIO_STATE.fullmatch(original):
            prefix, layer, attention, entry = match.groups()
            role = Role.CROSS if attention == "encoder" else Role.PRESENT if prefix == "present" else Role.PAST
            ports[name] = Port(role, int(layer), "key" if entry == "key" else "value")
    return ports
