"""The sequence lengths at which a model changes its behaviour, as its config states them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.bundle.specs import TextSpec

_LENGTH_SETTINGS = (
    "sliding_window",
    "sliding_window_size",
    "sliding_windows",
    "window_size",
    "attention_window",
    "attention_window_size",
    "attention_chunk_size",
    "local_attn_chunk_length",
    "local_radius",
    "keep_window_size",
    "index_topk",
    "floor_scale",
    "relative_attention_max_distance",
)
_REBUILD_THEIR_CACHE = ("phi3", "phimoe", "phi4_multimodal")


def add_thresholds(spec: TextSpec, config: Mapping[str, Any]) -> TextSpec:
    """Fill in `thresholds` and `rope_changes_after` from the decoder's config, given as a dict."""
    ropes = _list_rope_parameters(config)
    originals = [rope.get("original_max_position_embeddings") for rope in ropes]
    switches = [
        spec.declared_positions if "dynamic" in rope["rope_type"] else original
        for rope, original in zip(ropes, originals, strict=True)
        if "dynamic" in rope["rope_type"] or rope["rope_type"] == "longrope"
    ]
    # Ministral 3 scales its queries by how many original lengths have passed. Plain YaRN has no step there.
    steps = [original for rope, original in zip(ropes, originals, strict=True) if rope.get("llama_4_scaling_beta")]
    settings = [config.get(name) for name in _LENGTH_SETTINGS]
    windows = [size for setting in settings for size in (setting if isinstance(setting, list) else [setting])]
    lengths = _sort_valid_lengths([*windows, *steps, *switches, spec.rebuilds_cache_after])
    return replace(
        spec,
        thresholds=lengths,
        rope_changes_after=min(_sort_valid_lengths(switches), default=None),
        has_dynamic_rope=any("dynamic" in rope["rope_type"] for rope in ropes),
    )


def complete_saved_thresholds(spec: TextSpec | None, assets: Mapping[str, bytes]) -> TextSpec | None:
    """Derive the thresholds from the saved config, for a folder whose manifest does not record them."""
    if spec is None or spec.thresholds or "config.json" not in assets:
        return spec
    whole = json.loads(assets["config.json"])
    config = next((whole[key] for key in ("text_config", "decoder") if isinstance(whole.get(key), dict)), whole)
    spec = add_thresholds(spec, config)
    if config.get("model_type") in _REBUILD_THEIR_CACHE and spec.rope_changes_after:
        length = config.get("original_max_position_embeddings") or spec.rope_changes_after
        spec = add_thresholds(replace(spec, rebuilds_cache_after=length), config)
    return spec


def _list_rope_parameters(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List the config's RoPE parameters: one set, or one for each type of layer."""
    parameters = config.get("rope_parameters")
    if not isinstance(parameters, Mapping):
        return []
    candidates = [parameters, *parameters.values()]
    return [each for each in candidates if isinstance(each, Mapping) and isinstance(each.get("rope_type"), str)]


def _sort_valid_lengths(values: list[Any]) -> tuple[int, ...]:
    return tuple(sorted({value for value in values if type(value) is int and value > 0}))
