"""The patches that every run of a user's PyTorch model needs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nbtools.compat.torch_modules import get_forward_hook_table
from nbtools.compat.transformers_models import OUTPUT_HOOKS_FLAG
from nbtools.patching.patch import Patch, Undo
from nbtools.patching.rope_state import FreshRope


class _Unwatched(Patch):
    """Swaps nothing. Afterwards it takes off the hooks that transformers adds when a head reads hidden states."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        modules = self.locate()[0].modules()
        found = [(each, set(get_forward_hook_table(each)), OUTPUT_HOOKS_FLAG in vars(each)) for each in modules]

        def undo() -> None:
            for module, hooks, had_watchers in found:
                table = get_forward_hook_table(module)
                for key in table.keys() - hooks:
                    del table[key]
                if not had_watchers:
                    vars(module).pop(OUTPUT_HOOKS_FLAG, None)

        undos.append(undo)


class _Unwarned(Patch):
    """Swaps nothing. WavLM gives torch two masks of different types, which works, and no user can change."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        scope = ExitStack()
        undos.append(scope.close)
        scope.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask and attn_mask", UserWarning)


def inference_mode(model: Any) -> list[Patch]:
    """Like `model.eval()`, but each module gets its own flag back afterwards."""
    reason = "Dropout must be off, or no two runs agree."
    flags = [Patch((module, "training"), False, reason) for module in model.modules() if module.training]
    return [
        _Unwatched((model, "modules"), None, "The model is to be left as it was found."),
        _Unwarned((warnings, "filters"), None, "A notebook would show the warning at every run."),
        FreshRope((model, "modules"), None, "A result must not depend on what ran before."),
        *flags,
    ]
