"""The patches that every run of a user's PyTorch model needs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nbtools.patching.patch import Patch, Undo
from nbtools.patching.rope_state import FreshRope

_HAS_WATCHERS = "_output_capturing_hooks_installed"


class _Unwatched(Patch):
    """Swaps nothing. Afterwards it takes off the hooks that transformers adds when a head reads hidden states."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        found = [(each, set(each._forward_hooks), _HAS_WATCHERS in vars(each)) for each in self.locate()[0].modules()]

        def undo() -> None:
            for module, hooks, had_watchers in found:
                for key in module._forward_hooks.keys() - hooks:
                    del module._forward_hooks[key]
                if not had_watchers:
                    vars(module).pop(_HAS_WATCHERS, None)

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
        _Unwatched((model, "_forward_hooks"), None, "The model is to be left as it was found."),
        _Unwarned((warnings, "filters"), None, "A notebook would show the warning at every run."),
        FreshRope((model, "_modules"), None, "A result must not depend on what ran before."),
        *flags,
    ]
