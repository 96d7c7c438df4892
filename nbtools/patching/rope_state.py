"""Reset the state that transformers' rotary modules keep between calls, under longrope and dynamic RoPE.

Dynamic RoPE keeps the frequencies of the longest sequence so far, and resets them only for a sequence below the
original length. The same input then gives different logits depending on what ran before. The reference is the freshly
loaded model.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from nbtools.compat.torch_modules import get_buffer_table
from nbtools.patching.patch import Patch, Undo

_CACHED_LENGTH = "max_seq_len_cached"


def find_stateful_rope_modules(model: Any) -> list[Any]:
    """Find the rotary modules whose frequencies depend on the length of earlier inputs."""

    def is_stateful(module: Any) -> bool:
        rope_type = vars(module).get("rope_type")
        names = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
        return any(isinstance(name, str) and ("dynamic" in name or name == "longrope") for name in names)

    return [module for module in model.modules() if is_stateful(module)]


class ResetRopeState(Patch):
    """Start each pass of the target's rotary modules from their initial state, and restore their state at the end."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        for module in find_stateful_rope_modules(self.locate()[0]):
            buffers = get_buffer_table(module)
            undos.append(partial(_restore, module, dict(vars(module)), dict(buffers)))
            # Longrope writes into its buffer in place.
            buffers.update({name: each.clone() for name, each in buffers.items() if each is not None})
            undos.append(module.register_forward_pre_hook(_reset_frequencies).remove)


def _reset_frequencies(module: Any, _: Any) -> None:
    for name in [name for name in vars(module) if name.endswith(_CACHED_LENGTH)]:
        prefix = name.removesuffix(_CACHED_LENGTH)
        original = getattr(module, f"{prefix}original_inv_freq", None)
        if original is not None and getattr(module, name) > module.original_max_seq_len:
            setattr(module, name, module.original_max_seq_len)
            setattr(module, f"{prefix}inv_freq", original.clone())


def _restore(module: Any, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    for current, saved in ((vars(module), attributes), (get_buffer_table(module), buffers)):
        for name in current.keys() - saved.keys():
            del current[name]
        current.update(saved)
