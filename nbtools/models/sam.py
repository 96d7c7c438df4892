"""Segment Anything, as one graph or with `layout="split"` as an image encoder and a prompt decoder.

Both layouts take points and boxes. An unused kind of prompt is passed as an empty tensor.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers

from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import Axis, InputSpec
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, Case, PartPlan, Plan
from nbtools.data.inputs import Arrays
from nbtools.models.common.forward_family import ForwardFamily, match_classes
from nbtools.models.common.forward_plan import BATCH_AXIS, DEFAULT_SETTINGS, Signature, image_input
from nbtools.models.common.tiny import build_seeded, build_tiny_config
from nbtools.parity.forward.masks import MaskCase
from nbtools.patching import Patch

PROMPTS, POINTS, BOXES = "point_batch_size", "num_points", "num_boxes"
_PROMPT_INPUTS = ("input_points", "input_labels", "input_boxes")
_OUTPUTS = ("iou_scores", "pred_masks")
# Images, prompts, points and boxes. Many of the first two together show a repeat along the wrong axis.
_TRACED = (2, 3, 4, 3)
_CHECKS = ((3, 2, 1, 0), (1, 1, 0, 1), (1, 4, 3, 4))
_IMAGE_SIZE, _PATCH_SIZE = 64, 8


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    side, encoding = model.config.vision_config.image_size, model.config.prompt_encoder_config
    inputs = {
        "pixel_values": image_input(model.config.vision_config),
        "input_points": InputSpec("values", (BATCH, PROMPTS, POINTS, 2), span=(0, side), default=0, empty_along=2),
        "input_labels": InputSpec("values", (BATCH, PROMPTS, POINTS), "int64", (-1, 1), default=1),
        "input_boxes": InputSpec("values", (BATCH, PROMPTS, 4), span=(0, side), default=0, empty_along=1),
    }
    signature = Signature(inputs, {BATCH: BATCH_AXIS, PROMPTS: Axis(3), POINTS: Axis(4)})
    spec: dict[str, Any] = {
        "settings": {**DEFAULT_SETTINGS, "multimask_output": (True,)},
        "ignored": ("original_sizes", "reshaped_input_sizes"),
    }
    if options.layout != "split":
        return signature.plan([_plan_prompt_decoder(signature, MODEL, "pixel_values")], **spec)
    grid = encoding.image_embedding_size
    inputs["image_embeddings"] = InputSpec("values", (BATCH, encoding.hidden_size, grid, grid), span=(-0.5, 0.5))
    encoder = signature.part("vision_encoder", ["pixel_values"], ["image_embeddings"], _embed)
    return signature.plan([encoder, _plan_prompt_decoder(signature, "prompt_decoder", "image_embeddings")], **spec)


def _plan_prompt_decoder(signature: Signature, name: str, image: str) -> PartPlan:
    """Plan a graph that takes prompts. Boxes get their own axis, whose size is the number of prompts or 0."""
    inputs = {**signature.inputs, "input_boxes": replace(signature.inputs["input_boxes"], shape=(BATCH, BOXES, 4))}
    own = Signature(inputs, {**signature.axes, BOXES: Axis(3)}, adjust=_match_boxes_to_prompts)
    traced, *checks = (Case(dict(zip(own.axes, sizes, strict=True))) for sizes in (_TRACED, *_CHECKS))
    return replace(own.part(name, [image, *_PROMPT_INPUTS], _OUTPUTS, _segment), traced=traced, checks=tuple(checks))


def _match_boxes_to_prompts(arrays: Arrays) -> Arrays:
    boxes, prompts = arrays["input_boxes"], arrays["input_points"].shape[1]
    return {**arrays, "input_boxes": boxes.take(range(prompts), axis=1, mode="wrap")} if boxes.size else arrays


def _embed(model: transformers.PreTrainedModel, pixel_values: torch.Tensor) -> Mapping[str, Any]:
    return {"image_embeddings": model.get_image_embeddings(pixel_values)}


def _segment(model: transformers.PreTrainedModel, **inputs: Any) -> Mapping[str, Any]:
    if not torch.compiler.is_exporting():
        return dict(model(**{name: each for name, each in inputs.items() if each.numel()}))
    # The model compares the counts of prompts and boxes, which would tie them. So each prompt gets a box, of zeros
    # where there are none, and the count travels beside them.
    boxes, prompts = inputs["input_boxes"], inputs["input_points"].shape[1]
    spare = boxes.new_zeros(boxes.shape[0], prompts, 4)
    every = torch.cat([boxes, spare], dim=1).index_select(1, torch.arange(prompts))
    every.given = boxes.shape[1]
    return dict(model(**{**inputs, "input_boxes": every}))


def _encode_points_and_boxes(
    self: Any,
    input_points: torch.Tensor,
    input_labels: torch.Tensor,
    input_boxes: torch.Tensor,
    input_masks: torch.Tensor,
) -> Any:
    """Embed the points, their padding point and the box, and then select: a box replaces the padding point."""
    if not hasattr(input_boxes, "given"):
        return type(self).forward(self, input_points, input_labels, input_boxes, input_masks)
    rows, prompts, count, _ = input_points.shape
    points = torch.cat([input_points, input_points.new_zeros(rows, prompts, 1, 2)], dim=2)
    labels = torch.cat([input_labels, input_labels.new_full((rows, prompts, 1), -1)], dim=2)
    every = torch.cat([self._embed_points(points, labels, pad=False), self._embed_boxes(input_boxes)], dim=2)
    # 1 if there are boxes and 0 if not, in a form that the tracer cannot settle from the traced sizes.
    has_box = input_boxes.given // prompts
    places = torch.arange(count + 1 + has_box)
    sparse = every.index_select(2, places + torch.where(places >= count, torch.full_like(places, has_box), 0))
    return sparse, self.no_mask_embed.weight.reshape(1, -1, 1, 1).expand(rows, -1, *self.image_embedding_size)


def _repeat_interleave(self: Any, repeats: Any, dim: int) -> Any:
    sizes = [-1] * (self.ndim + 1)
    sizes[dim + 1] = repeats
    return self.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    """List the patches for the prompt encoder and for `repeat_interleave`."""
    return [
        Patch(
            (model.prompt_encoder, "forward"),
            _encode_points_and_boxes,
            "The model decides in Python whether there are points, boxes or both, and a trace would keep one answer.",
            name="either_prompt",
        ),
        Patch(
            "torch.Tensor.repeat_interleave",
            _repeat_interleave,
            "With a count that varies, the exporter repeats along the wrong axis. That shows only with several images "
            "and several prompts at once.",
            name="repeat_rows",
        ),
    ]


def build_tiny_sam(**settings: Any) -> transformers.PreTrainedModel:
    sizes = {"hidden_size": 32, "image_size": _IMAGE_SIZE, "patch_size": _PATCH_SIZE}
    blocks = {"num_hidden_layers": 2, "num_attention_heads": 4, "mlp_dim": 48}
    windows = {"window_size": 3, "global_attn_indexes": [1], "output_channels": 32, "num_pos_feats": 16}
    sections = {
        "vision_config": {**sizes, **blocks, **windows},
        "prompt_encoder_config": {**sizes, "mask_input_channels": 8},
        "mask_decoder_config": {"hidden_size": 32, **blocks, "iou_head_hidden_dim": 16},
    }
    config = build_tiny_config("sam", **{**sections, **settings})
    square = {"height": _IMAGE_SIZE, "width": _IMAGE_SIZE}
    images = transformers.SamImageProcessorPil(size={"longest_edge": _IMAGE_SIZE}, pad_size=square)
    return build_seeded(lambda: transformers.SamModel(config), transformers.SamProcessor(images))


FAMILY = ForwardFamily(
    name="sam",
    tasks=("mask-generation", "feature-extraction"),
    class_name="SamModel",
    matches=match_classes("sam", "SamModel"),
    plan=plan,
    patches=patches,
    layouts=("monolith", "split"),
    test_case=MaskCase,
    tiny={"sam": build_tiny_sam},
)
