"""MGP-STR reads a word in a picture three ways. Its logits are `char_logits`, `bpe_logits` and `wp_logits`."""

from __future__ import annotations

from typing import Any

import transformers

from nbtools.bundle.bundle import MODEL
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, Plan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.models.common.forward_family import ForwardFamily, only
from nbtools.models.common.forward_plan import ROWS, Signature, pixels
from nbtools.models.common.tiny import built, small_config
from nbtools.parity.forward.transcripts import SCENE_TEXT_HEADS, SceneTextCase, named_logits

_SMALL = {"image_size": (8, 32), "patch_size": 4, "max_token_length": 9, "num_bpe_labels": 50}


def plan(model: Any, options: Options) -> Plan:
    signature = Signature({"pixel_values": pixels(model.config)}, {BATCH: ROWS})
    stacks = find_stack(model, model)
    return signature.plan([signature.part(MODEL, signature.inputs, SCENE_TEXT_HEADS, named_logits, stacks=stacks)])


def small(**settings: Any) -> Any:
    """It has only the image half of a processor, since the other half downloads two tokenizers."""
    config = small_config("mgp-str", **{**_SMALL, "num_wordpiece_labels": 40, **settings})
    images = transformers.ViTImageProcessorPil(size=dict(zip(("height", "width"), config.image_size, strict=True)))
    return built(lambda: transformers.MgpstrForSceneTextRecognition(config), images)


FAMILY = ForwardFamily(
    name="mgp_str",
    tasks=("scene-text-recognition", "image-to-text"),
    class_name="MgpstrForSceneTextRecognition",
    matches=only("mgp-str", "MgpstrForSceneTextRecognition", "MGPSTRModel"),
    plan=plan,
    test_case=SceneTextCase,
    tiny={"mgp-str": small},
)
