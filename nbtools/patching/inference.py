"""The one patch that every run of a user's PyTorch model needs."""

from __future__ import annotations

from typing import Any

from nbtools.patching.patch import Patch


def inference_mode(model: Any) -> list[Patch]:
    """Like `model.eval()`, but each module gets its own flag back afterwards."""
    reason = "Dropout must be off, or no two runs agree."
    return [Patch((module, "training"), False, reason) for module in model.modules() if module.training]
