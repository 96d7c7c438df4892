"""Reversible monkey patches of attributes, methods and functions."""

from nbtools.patching.patch import Patch
from nbtools.patching.patch_set import PatchSet, apply_patches

__all__ = ["Patch", "PatchSet", "apply_patches"]
