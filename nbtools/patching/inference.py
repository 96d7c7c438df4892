"""The patches that every run of a user's PyTorch model needs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nbtools.compat.torch_modules import get_forward_hook_table
from nbtools.compat.transformers_models import OUTPUT_HOOKS_FLAG
from nbtools.patching.patch import Patch, Undo
from nbtools.patching.rope_state import ResetRopeState
from nbtools.patching.size_state import restore_sizes


class _RemoveOutputHooks(Patch):
    """Replaces nothing. On undo, it removes the hooks that transformers adds when a head reads hidden states."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        modules = self.locate()[0].modules()
        saved = [(each, set(get_forward_hook_table(each)), OUTPUT_HOOKS_FLAG in vars(each)) for each in modules]

        def undo() -> None:
            for module, hooks, had_flag in saved:
                table = get_forward_hook_table(module)
                for key in table.keys() - hooks:
                    del table[key]
                if not had_flag:
                    vars(module).pop(OUTPUT_HOOKS_FLAG, None)

        undos.append(undo)


class _SilenceMaskWarning(Patch):
    """Replaces nothing. It hides torch's harmless warning about WavLM's two mask types, which no user can fix."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        scope = ExitStack()
        undos.append(scope.close)
        scope.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask and attn_mask", UserWarning)


def inference_mode(model: Any) -> list[Patch]:
    """Build patches that act like `model.eval()`, and afterwards restore each module's flag, hooks and RoPE state."""
    reason = "Dropout must be off, or no two runs agree."
    flags = [Patch((module, "training"), False, reason) for module in model.modules() if module.training]
    offsets = [
        Patch((module, "rope_deltas"), None, "A model with multimodal RoPE remembers the images of its latest call.")
        for module in model.modules()
        if "rope_deltas" in vars(module)
    ]
    return [
        _RemoveOutputHooks((model, "modules"), None, "The model is to be left as it was found."),
        _SilenceMaskWarning((warnings, "filters"), None, "A notebook would show the warning at every run."),
        ResetRopeState((model, "modules"), None, "A result must not depend on what ran before."),
        restore_sizes(model),
        *offsets,
        *flags,
    ]
