"""Find out how a model takes its images or audio, by trying the usual layouts, and plan the encoder's graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from nbtools.base.errors import Error, summarize_error
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import MediaSpec
from nbtools.conversion.plan import Case, PartPlan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.dummy_media import draw_item
from nbtools.data.media import Arrays
from nbtools.models.common.plans import get_height_and_width

Encode = Callable[..., torch.Tensor]
"""From a model and the encoder's inputs to the embeddings, as (placeholder token, feature)."""

_MASKS = ("pixel_attention_mask", "pixel_mask", "feature_attention_mask", "input_features_mask")
_HEIGHT_STEPS, _REAL_PARTS = "height_in_steps", "real_parts"
# The first two are small, and serve as dummy items. The others have a single step, and more than a window of them.
_SIZES = {
    "whole": ((1, 1), (1, 4)),
    "tiles": ((1, 1), (2, 4), (3, 2)),
    "patches": ((2, 3), (3, 1), (1, 1), (1, 6), (4, 4), (9, 5), (7, 17)),
    "padded_patches": ((2, 3), (3, 1), (1, 1), (1, 6), (4, 4)),
    "strip": ((2, 3), (3, 1), (1, 1), (1, 4)),
    "anyres": ((2, 9), (5, 4), (13, 3), (1, 1)),
    "cropped": ((2, 3), (3, 1), (1, 1), (1, 6), (4, 4), (9, 5)),
}
_TRACED_SIZES = {"whole": (2, 2), "tiles": (2, 2)}
_TRACED_GRID = (3, 5)
_FRAMES_PER_POSITION = 2


def encode_with_model(kind: str, model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    """Call transformers' `get_image_features` or `get_audio_features`, and flatten what that returns."""
    output = _find_method(model, kind)(**inputs, return_dict=True)
    # Qwen3-VL's decoder also gets embeddings from some of the encoder's layers. They travel beside the last one's.
    groups = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    flat = [_flatten(group) for group in groups]
    return torch.cat(flat, dim=1) if len(flat) > 1 else flat[0]


def _flatten(features: Any) -> torch.Tensor:
    if isinstance(features, torch.Tensor):
        return features.reshape(-1, features.shape[-1])
    return torch.cat([_flatten(each) for each in features])


def _find_method(model: Any, kind: str) -> Any:
    """`generate` asks the base model first, whose method takes its defaults from the config."""
    name = f"get_{kind}_features"
    if (method := getattr(model.base_model, name, None) or getattr(model, name, None)) is None:
        raise Error(f"It has no {name}, which would show where its encoder ends")
    return method


def find_media(model: Any, kind: Literal["image", "audio"], token_id: int, encode: Encode) -> MediaSpec:
    """Return the first layout of dummy inputs that the model's encoder accepts."""
    faults = []
    for spec in _list_image_layouts(model, token_id) if kind == "image" else _list_audio_layouts(model, token_id):
        try:
            features = [_encode_dummy(model, encode, spec, size) for size in _SIZES[spec.layout][:2]]
        except Exception as error:
            faults.append(summarize_error(error))
            continue
        # Some models take the sizes, and ignore them.
        if spec.sizes is None or len(features[0]) != len(features[1]):
            items = tuple((*size, len(each)) for size, each in zip(_SIZES[spec.layout], features, strict=False))
            return replace(spec, feature_size=features[0].shape[1], dummy_items=items)
    cause = f" The last that was tried gave: {faults[-1]}" if faults else ""
    raise Error(f"Its encoder takes none of the layouts of {kind} inputs that the export knows.{cause}".rstrip("."))


def _encode_dummy(model: Any, encode: Encode, spec: MediaSpec, size: tuple[int, int]) -> torch.Tensor:
    with torch.no_grad():
        return encode(model, **{name: torch.tensor(array) for name, array in _draw(spec, size).items()})


def _list_image_layouts(model: Any, token_id: int) -> Iterator[MediaSpec]:
    config = _get_setting(model.config, "vision_config", "vq_config") or model.config
    keywords = inspect.signature(_find_method(model, "image")).parameters
    layout = partial(MediaSpec, "image", token_id, "pixel_values")
    channels = _get_setting(config, "num_channels", "in_channels", "in_chans") or 3
    patch = _get_setting(config, "patch_size")
    patch = get_height_and_width(patch)[0] if patch else 1
    merged = _get_setting(config, "spatial_merge_size", "merge_size") or _get_setting(
        model.config, "spatial_merge_size"
    )
    if "image_merge_sizes" in keywords:
        layout = partial(layout, extras={"image_merge_sizes": ()})
    if "high_res_pixel_values" in keywords:
        large = get_height_and_width(model.config.high_res_vision_config.image_size)
        layout = partial(layout, extras={"high_res_pixel_values": (channels, *large)})
    if "target_sizes" in keywords:
        # Two merges in a row each halve the grid.
        yield layout("strip", (channels, patch), sizes="target_sizes", size_step=4)
        return
    if "image_grid_thw" in keywords:
        frames = _get_setting(config, "temporal_patch_size", "patch_temporal") or 1
        for shape in ((channels * frames * patch**2,), (channels * patch**2,), (channels, patch, patch)):
            yield layout("patches", shape, sizes="image_grid_thw", size_step=merged or 2)
        yield layout("patches", (*[patch * (merged or 2)] * 2, channels), sizes="image_grid_thw")
        return
    if "spatial_shapes" in keywords:
        step = _get_setting(model.config, "downsample_factor") or 1
        yield layout("padded_patches", (channels * patch**2,), "pixel_attention_mask", "spatial_shapes", step)
        return
    if "image_position_ids" in keywords:
        pooled = _get_setting(config, "pooling_kernel_size") or 1
        for side, step in ((patch, pooled), (patch * pooled, 1)):
            yield layout("padded_patches", (channels * side**2,), sizes="image_position_ids", size_step=step)
        return
    size = _get_setting(config, "image_size", "resolution")
    if grids := _get_setting(model.config, "image_grid_pinpoints"):
        # LLaVA-OneVision tiles an image or not by the other images in its row, so one cannot be encoded alone.
        if "batch_num_images" not in keywords:
            most = 1 + max(height * width for height, width in grids) // size**2
            yield layout("anyres", (channels, size, size), sizes="image_sizes", size_step=size // 3, most_tiles=most)
        return
    if "image_sizes" in keywords:
        yield layout("cropped", (channels,), sizes="image_sizes", size_step=patch * (merged or 1))
    if size:
        whole = (channels, *get_height_and_width(size))
        mask = next((name for name in _MASKS if name in keywords), None)
        yield layout("whole", whole, mask)
        yield layout("tiles", whole, mask)


def _list_audio_layouts(model: Any, token_id: int) -> Iterator[MediaSpec]:
    """The encoders that are built like Whisper's, and hear a window of fixed length."""
    config = getattr(model.config, "audio_config", None)
    keywords = inspect.signature(model.forward).parameters
    bins, positions = (
        _get_setting(config, *names)
        for names in (["num_mel_bins"], ["max_source_positions", "max_position_embeddings"])
    )
    if bins and positions:
        mask = next((name for name in _MASKS if name in keywords), None)
        yield MediaSpec("audio", token_id, "input_features", "whole", (bins, positions * _FRAMES_PER_POSITION), mask)


def _get_setting(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def plan_encoder(model: Any, spec: MediaSpec, encode: Encode, output_name: str) -> PartPlan:
    """Plan the encoder's graph.

    It takes any number of items if they need no sizes and come back as one tensor. Otherwise Python loops over them,
    and the graph takes one.
    """
    axes = spec.describe_shape()
    is_batched = spec.layout == "whole" and _runs_as_batch(model, spec, encode)
    shape = axes if is_batched or spec.layout == "patches" else (1, *axes[1:])
    shapes_of_sizes: dict[str, tuple[int | str, ...]] = {
        "patches": (1, 3),
        "padded_patches": (1, 2) if spec.mask else (*shape[:2], 2),
    }
    inputs = [PortPlan(spec.values, Port(Role.MEDIA), shape)]
    if spec.mask:
        inputs.append(PortPlan(spec.mask, Port(Role.MEDIA_MASK), spec.compute_mask_shape(shape)))
    if spec.sizes:
        inputs.append(PortPlan(spec.sizes, Port(Role.MEDIA_SIZES), shapes_of_sizes.get(spec.layout, (1, 2))))

    inputs += [PortPlan(name, None, (1, *each)) for name, each in spec.extras.items()]
    step = spec.size_step

    def make_case(size: tuple[int, int], count: int) -> Case:
        by_layout = {
            "whole": {**({str(axes[0]): count} if is_batched else {}), _REAL_PARTS: size[1]},
            "tiles": {"num_tiles": size[0], _REAL_PARTS: size[1]},
            "patches": {_HEIGHT_STEPS: size[0], "num_patches": size[0] * size[1] * step**2},
            "padded_patches": {_HEIGHT_STEPS: size[0], "num_patches": (size[0] * size[1] + 1) * step**2},
            "strip": {_HEIGHT_STEPS: size[0], "strip_width": size[0] * size[1] * step**2 * spec.shape[-1]},
            "anyres": {"height": size[0] * step, "width": size[1] * step, "num_tiles": spec.most_tiles},
            "cropped": {"height": size[0] * step, "width": size[1] * step},
        }
        return Case(by_layout[spec.layout])

    def draw(case: Case) -> Arrays:
        sizes = case.sizes
        if _HEIGHT_STEPS in sizes:
            patches = sizes["num_patches"] if "num_patches" in sizes else sizes["strip_width"] // spec.shape[-1]
            area = patches // step**2 - (spec.layout == "padded_patches")
            return _draw(spec, (sizes[_HEIGHT_STEPS], max(1, area // sizes[_HEIGHT_STEPS])))
        if "height" in sizes:
            return _draw(spec, (max(1, sizes["height"] // step), max(1, sizes["width"] // step)))
        size = sizes.get("num_tiles", 1), sizes[_REAL_PARTS]
        items = [_draw(spec, size, seed) for seed in range(sizes.get(str(axes[0]), 1))]
        return {name: np.concatenate([item[name] for item in items]) for name in items[0]}

    return PartPlan(
        "vision_encoder" if spec.kind == "image" else "audio_encoder",
        tuple(inputs),
        (PortPlan(output_name, Port(Role.MEDIA_FEATURES), (f"num_{spec.kind}_tokens", spec.feature_size)),),
        make_case(_TRACED_SIZES.get(spec.layout, _TRACED_GRID), 2),
        tuple(make_case(size, 1 + 2 * index) for index, size in enumerate(_SIZES[spec.layout])),
        stacks=_find_copyable_stack(model, spec),
        call=lambda model, **arguments: {output_name: encode(model, **arguments)},
        draw=draw,
        is_guessed=True,
        reads_sizes_from_values=bool(spec.sizes or spec.mask or spec.layout == "tiles"),
    )


def _draw(spec: MediaSpec, size: tuple[int, int], seed: int = 0) -> Arrays:
    item = draw_item(spec, size, np.random.default_rng([*size, seed]))
    # Other runtimes feed an image's mask as booleans.
    return {name: array != 0 if name == spec.mask and spec.kind == "image" else array for name, array in item.items()}


def _runs_as_batch(model: Any, spec: MediaSpec, encode: Encode) -> bool:
    if spec.mask or spec.extras or getattr(encode, "func", None) is not encode_with_model:
        return False
    with torch.no_grad():
        values = torch.tensor(_draw(spec, (1, 1))[spec.values])
        return isinstance(_find_method(model, spec.kind)(values, return_dict=True).pooler_output, torch.Tensor)


def _find_copyable_stack(model: Any, spec: MediaSpec) -> tuple[str, ...]:
    """Find the encoder's blocks, unless the code around them treats some differently or reads an earlier one."""
    config = getattr(model.config, "vision_config" if spec.kind == "image" else "audio_config", None)
    settings: Mapping[str, Any] = {**vars(model.config), **vars(config or model.config)}
    if any(settings.get(name) for name in ("fullatt_block_indexes", "deepstack_visual_indexes", "insert_layer_id")):
        return ()
    if settings.get("vision_feature_layer", -1) != -1:
        return ()
    towers = (each for each in model.modules() if type(vars(each).get("config")) is type(config))
    return find_stack(model, tower) if (tower := next(towers, None)) else ()
