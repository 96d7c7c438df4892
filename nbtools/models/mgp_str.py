"""MGP-STR scene text recognition, with three heads: `char_logits`, `bpe_logits` and `wp_logits`."""

from __future__ import annotations

from typing import Any

import transformers

from nbtools.bundle.bundle import MODEL
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, Plan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.models.common.forward_family import ForwardFamily, match_classes
from nbtools.models.common.forward_plan import BATCH_AXIS, Signature, image_input
from nbtools.models.common.tiny import build_seeded, build_tiny_config
from nbtools.parity.forward.transcripts import SCENE_TEXT_HEADS, SceneTextCase, run_with_named_logits

_TINY_CONFIG = {"image_size": (8, 32), "patch_size": 4, "max_token_length": 9, "num_bpe_labels": 50}


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    signature = Signature({"pixel_values": image_input(model.config)}, {BATCH: BATCH_AXIS})
    stacks = find_stack(model, model)
    return signature.plan(
        [signature.part(MODEL, signature.inputs, SCENE_TEXT_HEADS, run_with_named_logits, stacks=stacks)]
    )


def build_tiny_mgp_str(**settings: Any) -> transformers.PreTrainedModel:
    """Build a tiny MGP-STR with only an image processor, since the full processor downloads two tokenizers."""
    config = build_tiny_config("mgp-str", **{**_TINY_CONFIG, "num_wordpiece_labels": 40, **settings})
    images = transformers.ViTImageProcessorPil(size=dict(zip(("height", "width"), config.image_size, strict=True)))
    return build_seeded(lambda: transformers.MgpstrForSceneTextRecognition(config), images)


FAMILY = ForwardFamily(
    name="mgp_str",
    tasks=("scene-text-recognition", "image-to-text"),
    class_name="MgpstrForSceneTextRecognition",
    matches=match_classes("mgp-str", "MgpstrForSceneTextRecognition", "MGPSTRModel"),
    plan=plan,
    test_case=SceneTextCase,
    tiny={"mgp-str": build_tiny_mgp_str},
)
