"""Patches for architectures that need no family of their own, each in a module that defines `list_patches`.

They go by the code that a model is built from, so they also reach a backbone or an encoder inside another model.
"""

from __future__ import annotations

import importlib

import torch

from nbtools.patching import Patch

PATCH_MODULES = {
    "dbrx": "dbrx",
    "hy_v4_vl": "hy_v4_vl",
    "led": "longformer",
    "longformer": "longformer",
    "pegasus_x": "pegasus_x",
    "switch_transformers": "switch_transformers",
}
"""Our module for each of the packages under `transformers.models`."""


def list_architecture_patches(model: torch.nn.Module) -> list[Patch]:
    """List the patches for every architecture that has a module in `model`."""
    sources = dict.fromkeys(type(module).__module__ for module in model.modules())
    patches: list[Patch] = []
    for source in sources:
        match source.split("."):
            case ["transformers", "models", package, *_] if package in PATCH_MODULES:
                patches += importlib.import_module(f"{__name__}.{PATCH_MODULES[package]}").list_patches(source)
    return patches
