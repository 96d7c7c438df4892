"""Shrink the default config of any architecture to a tiny one that keeps one layer of each type.

The rules go by the names of a config's fields, which architectures mostly share. What they cannot know about one
architecture is in `shrinking_settings.py`.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import transformers

from nbtools.base.errors import unknown_name_error
from nbtools.models.common.shrinking_settings import HEAD_SIZE, SETTINGS, SIZE_RULES, VOCAB_SIZE
from nbtools.models.common.tiny import TOKENS

_DEPTHS = re.compile(r"(\w+_)?(num_\w*layers|n_\w*layers?|(en|de)coder_layers)|layers|depth|num_blocks|resampler_depth")
_NOT_DEPTHS = re.compile(r"\w*(shared|dense|nextn|mtp|add|window)\w*")
_MAIN_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
# Lists of the numbers of some layers, as opposed to lists with an entry for each layer.
_LAYER_NUMBERS = re.compile(r"\w*(_layers|_layer_ids|_indexes|_indices|_idxs)")
_TOKEN_ID = re.compile(r"\w*(token_id|token_index|_(start|end|patch|newline|loc|mask|res|subpatch)_id)")
_STAGE_DEPTHS = ("depths", "depth", "num_block_repeats", "n_attn_blocks", "stage_num_blocks", "stage_numb_of_layers")
_STAGE_WIDTHS = ("hidden_sizes", "embed_dim", "embed_dims", "embedding_size", "hidden_size")
_MIN_LAYERS = 2
_PATCHES_PER_SIDE = 4


def shrink_config(model_type: str, **settings: Any) -> transformers.PreTrainedConfig:
    """Build a tiny config of `model_type`, with its nested configs shrunk too.

    `settings` override its fields. A dict for a nested config, such as `text_config`, overrides only the fields in it.
    """
    config_class = transformers.CONFIG_MAPPING[model_type]
    own = SETTINGS.get(model_type, {})
    # Some configs have no default for what they nest.
    nested = {
        name: {"model_type": each["model_type"]}
        for name, each in own.items()
        if isinstance(each, dict) and "model_type" in each
    }
    return _shrink(config_class(**nested), settings, {}, {})


def _shrink(config: Any, settings: Mapping[str, Any], from_parent: Mapping[str, Any], token_ids: dict[int, int]) -> Any:
    """`token_ids` maps the special tokens' ids to their new ones, so that nested configs agree on them."""
    names = [field.name for field in dataclasses.fields(config) if field.init]
    fields = {name: vars(config)[name] for name in names if name in vars(config)}
    nested = {name: each for name, each in fields.items() if isinstance(each, transformers.PreTrainedConfig)}
    plain = {name: each for name, each in fields.items() if name not in nested}
    sizes = _shrink_stages(plain) if _has_stages(plain) else {**_shrink_sizes(plain), **_shrink_layers(config, plain)}
    chosen = {**_find_changed_fields(config, plain), **sizes, **_renumber_tokens(plain, token_ids)}
    if rope := plain.get("rope_parameters"):
        has_sections = "mrope_section" in (config.ignore_keys_at_rope_validation or ())
        chosen["rope_parameters"] = _shrink_rope(rope, sizes.get("qk_rope_head_dim", HEAD_SIZE), has_sections)
    own = {**SETTINGS.get(config.model_type, {}), **from_parent}
    if stray := [name for name in settings if not hasattr(config, name) and name not in ("is_decoder", *own)]:
        raise unknown_name_error(f"{config.model_type} setting", stray[0], config.to_dict())
    for name, each in nested.items():
        if isinstance(given := settings.get(name, {}), Mapping):
            inherited = {key: value for key, value in own.get(name, {}).items() if key != "model_type"}
            chosen[name] = _shrink(each, given, inherited, token_ids)
    overrides = {
        config.attribute_map.get(name, name): value
        for name, value in {**own, **settings}.items()
        if name not in nested or not isinstance(value, Mapping)
    }
    if config.is_encoder_decoder:
        chosen.setdefault("decoder_start_token_id", TOKENS["bos_token_id"])
    return type(config)(**_fit_layers({**chosen, **copy.deepcopy(overrides)}, chosen, overrides))


def _find_changed_fields(config: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Find the fields that a parent config has set. The rest are left out, so that derived ones are derived anew."""
    defaults: dict[str, Any] = {}
    with suppress(Exception):
        defaults = vars(type(config)())
    return {name: copy.deepcopy(each) for name, each in fields.items() if each != defaults.get(name)}


def _shrink_sizes(fields: Mapping[str, Any]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for name, value in fields.items():
        if type(value) is int and value > 0 and (size := _find_size(name)):
            sizes[name] = min(value, size)
        if type(value) is int and _DEPTHS.fullmatch(name) and not _NOT_DEPTHS.fullmatch(name):
            sizes[name] = min(value, _MIN_LAYERS)
    # Attention that was not grouped stays so.
    if "num_attention_heads" in sizes and fields.get("num_key_value_heads") == fields["num_attention_heads"]:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    if type(fields.get("image_size")) is int and type(fields.get("patch_size")) is int:
        sizes["image_size"] = _PATCHES_PER_SIDE * fields["patch_size"]
    return sizes


def _find_size(name: str) -> int | None:
    return next((size for pattern, size in SIZE_RULES.items() if re.fullmatch(pattern, name)), None)


def _shrink_rope(rope: Mapping[str, Any], head_size: int, has_sections: bool) -> dict[str, Any]:
    """Fit RoPE's parameters, which may be nested by layer type, to the tiny head size and context length."""
    shrunk: dict[str, Any] = {
        name: _shrink_rope(each, head_size, has_sections) if isinstance(each, Mapping) else each
        for name, each in rope.items()
    }
    if fraction := shrunk.get("partial_rotary_factor"):
        shrunk["partial_rotary_factor"] = fraction = 1.0 if fraction == 1 else 0.5
    # The sections of multimodal RoPE have a default in the model's code, for its real head size.
    if "mrope_section" in shrunk or (has_sections and "rope_theta" in shrunk):
        pairs, count = int(head_size * (fraction or 1)) // 2, len(shrunk.get("mrope_section") or "thw")
        shrunk["mrope_section"] = [len(range(section, pairs, count)) for section in range(count)]
    if "original_max_position_embeddings" in shrunk:
        shrunk["original_max_position_embeddings"] = _find_size("original_max_position_embeddings")
    return shrunk


def _shrink_layers(config: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the first layer of each type. A layer's type is all that the config's lists say about it."""
    depth_name = next((name for name in _MAIN_DEPTHS if type(fields.get(name)) is int), None)
    if depth_name is None or (depth := fields[depth_name]) <= _MIN_LAYERS:
        return {}
    lists = {name: each for name, each in fields.items() if isinstance(each, list | tuple) and each}
    numbered = {name: each for name, each in lists.items() if _holds_layer_numbers(name, each, depth)}
    per_layer = {name: each for name, each in lists.items() if len(each) == depth and name not in numbered}
    first_of_type: dict[str, int] = {}
    for layer in range(depth):
        layer_type = [each[layer] for each in per_layer.values()], [layer in each for each in numbered.values()]
        first_of_type.setdefault(repr(layer_type), layer)
    kept = sorted(first_of_type.values())
    kept = sorted(kept + [layer for layer in range(depth) if layer not in kept][: max(0, _MIN_LAYERS - len(kept))])
    return {
        depth_name: len(kept),
        **{name: [_shrink_entry(name, each[layer]) for layer in kept] for name, each in per_layer.items()},
        **{name: [kept.index(layer) for layer in kept if layer in each] for name, each in numbered.items()},
    }


def _holds_layer_numbers(name: str, values: Sequence[Any], depth: int) -> bool:
    are_numbers = all(type(each) is int and 0 <= each < depth for each in values)
    return are_numbers and bool(_LAYER_NUMBERS.fullmatch(name)) and len(set(values)) == len(values)


def _shrink_entry(name: str, value: Any) -> Any:
    size = _find_size(name.removesuffix("_per_layer"))
    return min(value, size) if size and type(value) is int else value


def _fit_layers(fields: dict[str, Any], shrunk: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Where the overrides set another depth, repeat the pattern of the kept layers to that depth."""
    name = next((name for name in _MAIN_DEPTHS if type(shrunk.get(name)) is int), None)
    if name is None:
        return fields
    kept, depth = shrunk[name], overrides.get(name, len(overrides.get("layer_types") or ()) or shrunk[name])
    if type(depth) is not int or depth == kept:
        return fields
    for other, values in shrunk.items():
        if other in overrides or not isinstance(values, list):
            continue
        if _holds_layer_numbers(other, values, kept):
            fields[other] = [layer for layer in range(depth) if layer % kept in values]
        elif len(values) == kept:
            fields[other] = [values[layer % kept] for layer in range(depth)]
    return {**fields, name: depth}


def _has_stages(fields: Mapping[str, Any]) -> bool:
    """Tell whether this is a vision model whose stages each have their own width and resolution."""
    return any(isinstance(fields.get(name), list | tuple) for name in (*_STAGE_DEPTHS, "hidden_sizes"))


def _shrink_stages(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Keep every stage, with one block and a quarter of its width. The first has two, since blocks may alternate."""
    sizes: dict[str, Any] = {}
    for name, value in fields.items():
        if name in _STAGE_DEPTHS and isinstance(value, list | tuple):
            sizes[name] = [min(depth, 1 if stage else 2) for stage, depth in enumerate(value)]
        elif name in _STAGE_WIDTHS and isinstance(value, list | tuple) and not any(each % 32 for each in value):
            sizes[name] = [each // 4 for each in value]
        elif name in _STAGE_WIDTHS and type(value) is int and value % 32 == 0:
            sizes[name] = value // 4
    return sizes


def _renumber_tokens(fields: Mapping[str, Any], token_ids: dict[int, int]) -> dict[str, Any]:
    """Give padding, start and end the byte tokenizer's ids, and other special tokens the ids just after its own."""

    def renumber(token_id: int) -> int:
        spare = VOCAB_SIZE - TOKENS["vocab_size"]
        return token_ids.setdefault(token_id, TOKENS["vocab_size"] + len(token_ids) % spare)

    usual = {**TOKENS, "decoder_start_token_id": TOKENS["bos_token_id"], "forced_eos_token_id": None}
    renumbered: dict[str, Any] = {}
    for name, value in fields.items():
        if name in usual and name != "vocab_size":
            renumbered[name] = usual[name]
        elif _TOKEN_ID.fullmatch(name) and type(value) is int:
            renumbered[name] = renumber(value)
        elif name.endswith("_token_ids") and isinstance(value, list | tuple):
            renumbered[name] = [renumber(each) for each in value]
        elif name.endswith("suppress_tokens"):
            renumbered[name] = None
    return renumbered
