"""Reversible swaps of attributes, methods and functions."""

from nbtools.patching.patch import Patch
from nbtools.patching.patch_set import PatchSet, applied

__all__ = ["Patch", "PatchSet", "applied"]
