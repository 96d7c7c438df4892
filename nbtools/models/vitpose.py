"""ViTPose: a heatmap for each keypoint. The models with experts also take a `dataset_index` for each row."""

from __future__ import annotations

from typing import Any

import transformers

from nbtools.base.imports import require
from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import InputSpec
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, Plan
from nbtools.models.common.forward_family import ForwardFamily, only
from nbtools.models.common.forward_plan import AS_DICT, ROWS, Signature, pixels
from nbtools.models.common.tiny import built, small_config
from nbtools.parity.forward.keypoints import EXPERT, KeypointCase

_SIZE = {"height": 64, "width": 48}
_SMALL = {"patch_size": [8, 8], "part_features": 8, "num_hidden_layers": 2, "out_indices": [2]}


def plan(model: Any, options: Options) -> Plan:
    backbone = model.config.backbone_config
    inputs = {"pixel_values": pixels(backbone)}
    if backbone.num_experts > 1:
        inputs[EXPERT] = InputSpec("ids", (BATCH,), "int64", (0, backbone.num_experts - 1))
    signature = Signature(inputs, {BATCH: ROWS})
    part = signature.part(MODEL, inputs, ["heatmaps"], overrides=AS_DICT)
    return signature.plan([part], ignored=() if EXPERT in inputs else (EXPERT,))


def _processor_class() -> Any:
    require("scipy", "pose", "ViTPose's processor")
    return transformers.VitPoseImageProcessorPil


def small(num_experts: int = 3, **settings: Any) -> Any:
    backbone = small_config("vitpose_backbone", **_SMALL, image_size=list(_SIZE.values()), num_experts=num_experts)
    config = small_config("vitpose", **{"backbone_config": backbone, "num_labels": 5, **settings})
    images = _processor_class()(size=_SIZE)
    return built(lambda: transformers.VitPoseForPoseEstimation(config), images)


FAMILY = ForwardFamily(
    name="vitpose",
    tasks=("keypoint-detection",),
    class_name="VitPoseForPoseEstimation",
    matches=only("vitpose", "VitPoseForPoseEstimation"),
    plan=plan,
    load_processor=lambda name, **options: _processor_class().from_pretrained(name, **options),
    test_case=KeypointCase,
    tiny={"vitpose": small},
)
