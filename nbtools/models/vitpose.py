"""ViTPose: a heatmap for each keypoint. The models with experts also take a `dataset_index` for each row."""

from __future__ import annotations

from typing import Any

import transformers

from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import InputSpec
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, Plan
from nbtools.models.common.forward_family import ForwardFamily, match_classes
from nbtools.models.common.forward_plan import BATCH_AXIS, RETURN_DICT, Signature, image_input
from nbtools.models.common.tiny import build_seeded, build_tiny_config
from nbtools.parity.forward.keypoints import EXPERT, KeypointCase

_SIZE = {"height": 64, "width": 48}
_TINY_CONFIG = {"patch_size": [8, 8], "part_features": 8, "num_hidden_layers": 2, "out_indices": [2]}


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    backbone = model.config.backbone_config
    inputs = {"pixel_values": image_input(backbone)}
    if backbone.num_experts > 1:
        inputs[EXPERT] = InputSpec("ids", (BATCH,), "int64", (0, backbone.num_experts - 1))
    signature = Signature(inputs, {BATCH: BATCH_AXIS})
    part = signature.part(MODEL, inputs, ["heatmaps"], overrides=RETURN_DICT)
    return signature.plan([part], ignored=() if EXPERT in inputs else (EXPERT,))


def build_tiny_vitpose(num_experts: int = 3, **settings: Any) -> transformers.PreTrainedModel:
    backbone = build_tiny_config(
        "vitpose_backbone", **_TINY_CONFIG, image_size=list(_SIZE.values()), num_experts=num_experts
    )
    config = build_tiny_config("vitpose", **{"backbone_config": backbone, "num_labels": 5, **settings})
    images = transformers.VitPoseImageProcessorPil(size=_SIZE)
    return build_seeded(lambda: transformers.VitPoseForPoseEstimation(config), images)


FAMILY = ForwardFamily(
    name="vitpose",
    tasks=("keypoint-detection",),
    class_name="VitPoseForPoseEstimation",
    matches=match_classes("vitpose", "VitPoseForPoseEstimation"),
    plan=plan,
    load_processor=lambda name, **options: transformers.VitPoseImageProcessorPil.from_pretrained(name, **options),
    test_case=KeypointCase,
    tiny={"vitpose": build_tiny_vitpose},
)
