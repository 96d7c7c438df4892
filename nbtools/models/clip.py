"""CLIP, as one graph or with `layout="split"` as a text tower, a vision tower and their similarity."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers
import torch
import transformers

from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import Axis, InputSpec
from nbtools.conversion.loading.omissions import note_dropped_outputs
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, Plan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.dummy_inputs import as_sentences
from nbtools.models.common.forward_family import ForwardFamily, match_classes
from nbtools.models.common.forward_plan import BATCH_AXIS, RETURN_DICT, Signature, image_input, text_axis, text_inputs
from nbtools.models.common.tiny import TOKENS, build_byte_tokenizer, build_seeded, build_tiny_config
from nbtools.parity.forward.captions import CaptionCase

IMAGE_BATCH = "image_batch_size"
_TEXT, _LOGITS = ("input_ids", "attention_mask"), ("logits_per_image", "logits_per_text")
_IMAGE_SIZE = 16
_TOWER_ADVICE = "For a tower's hidden states, export that tower alone, as a CLIPTextModel or a CLIPVisionModel."
# The first checkpoints name the wrong end token. Their model pools at the highest id instead, which is the right one.
_LEGACY_EOS_TOKEN_ID = 2


def build_signature(model: transformers.PreTrainedModel) -> Signature:
    """Describe CLIP's inputs. Texts and images have separate batch axes."""
    text = model.config.text_config
    inputs = {**text_inputs(text.vocab_size), "pixel_values": image_input(model.config.vision_config, IMAGE_BATCH)}
    axes = {BATCH: BATCH_AXIS, IMAGE_BATCH: Axis(typical=3), LENGTH: text_axis(model.text_model, text)}
    end = text.vocab_size - 1 if text.eos_token_id == _LEGACY_EOS_TOKEN_ID else text.eos_token_id
    return Signature(inputs, axes, adjust=as_sentences(text, end))


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    """Plan one graph, or with `layout="split"` the two towers and their similarity."""
    signature = build_signature(model)
    texts, images = find_stack(model, model.text_model), find_stack(model, model.vision_model)
    outputs = (*_LOGITS, "text_embeds", "image_embeds")
    whole = signature.part(MODEL, signature.inputs, outputs, stacks=texts + images, overrides=RETURN_DICT)
    notes = tuple(note_dropped_outputs(["text_model_output", "vision_model_output"], _TOWER_ADVICE))
    if options.layout != "split":
        return replace(signature.plan([whole]), notes=notes)
    for name, rows in (("text_embeds", BATCH), ("image_embeds", IMAGE_BATCH)):
        signature.inputs[name] = InputSpec("values", (rows, model.config.projection_dim), span=(-0.2, 0.2))
    parts = [
        signature.part("text", _TEXT, ["text_embeds"], _text_tower, stacks=texts),
        signature.part("vision", ["pixel_values"], ["image_embeds"], _vision_tower, stacks=images),
        signature.part("similarity", ["text_embeds", "image_embeds"], _LOGITS, _similarity),
    ]
    return replace(signature.plan(parts, whole=whole), notes=notes)


def _text_tower(model: transformers.PreTrainedModel, **inputs: Any) -> Mapping[str, Any]:
    return {"text_embeds": torch.nn.functional.normalize(model.get_text_features(**inputs).pooler_output, dim=-1)}


def _vision_tower(model: transformers.PreTrainedModel, **inputs: Any) -> Mapping[str, Any]:
    return {"image_embeds": torch.nn.functional.normalize(model.get_image_features(**inputs).pooler_output, dim=-1)}


def _similarity(
    model: transformers.PreTrainedModel, text_embeds: torch.Tensor, image_embeds: torch.Tensor
) -> Mapping[str, Any]:
    logits = text_embeds @ image_embeds.T * model.logit_scale.exp()
    return {"logits_per_text": logits, "logits_per_image": logits.T}


def build_tiny_clip(**settings: Any) -> transformers.PreTrainedModel:
    """Build a tiny CLIP whose end-of-text token has the highest id, as in the real checkpoints."""
    tokenizer, end = build_byte_tokenizer(), TOKENS["vocab_size"]
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    closing = tokenizers.processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", end)])
    tokenizer.backend_tokenizer.post_processor = closing
    towers = {
        "text_config": build_tiny_config("clip_text_model", vocab_size=end + 1, eos_token_id=end).to_dict(),
        "vision_config": build_tiny_config("clip_vision_model", image_size=_IMAGE_SIZE, patch_size=4).to_dict(),
    }
    config = build_tiny_config("clip", **{**towers, "projection_dim": 16, "logit_scale_init_value": 2.6592, **settings})
    square = {"height": _IMAGE_SIZE, "width": _IMAGE_SIZE}
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": _IMAGE_SIZE}, crop_size=square)
    model = build_seeded(lambda: transformers.CLIPModel(config), transformers.CLIPProcessor(images, tokenizer))
    model.logit_scale.data.fill_(config.logit_scale_init_value)
    return model


FAMILY = ForwardFamily(
    name="clip",
    tasks=("zero-shot-image-classification", "feature-extraction"),
    class_name="CLIPModel",
    matches=match_classes("clip", "CLIPModel"),
    plan=plan,
    layouts=("monolith", "split"),
    test_case=CaptionCase,
    tiny={"clip": build_tiny_clip},
)
