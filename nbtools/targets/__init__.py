"""One target for each program that loads our folders. Importing one does not import torch."""

from nbtools.base.errors import unknown_name_error
from nbtools.targets.genai import GenAI
from nbtools.targets.onnxruntime import OnnxRuntime
from nbtools.targets.optimum import Optimum
from nbtools.targets.target import Target
from nbtools.targets.transformers_js import TransformersJs

TARGETS: dict[str, Target] = {target.name: target for target in (OnnxRuntime(), GenAI(), TransformersJs(), Optimum())}
DEFAULT_TARGET = OnnxRuntime.name


def get_target(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise unknown_name_error("target", name, TARGETS)
    return TARGETS[name]
