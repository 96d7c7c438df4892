"""Whether a model fits in memory, asked before it is read, built or copied."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from nbtools.base.memory import check_memory

_FLOAT32 = 4


def check_room(model: Any, copies: int, doing: str) -> None:
    """Refuse unless so many float32 copies of its weights fit beside what is in memory now."""
    count = sum(weight.numel() for weight in model.parameters())
    what = f"{doing} this {type(model).__name__} of {count:,} parameters"
    check_memory(copies * count * _FLOAT32, what, "Free some, or use a smaller model or a larger machine.")


def outline(build: Callable[[], Any]) -> Any:
    """What `build` makes, with shapes and no weights. If it cannot be made that way, an empty module."""
    with suppress(Exception), torch.device("meta"):
        return build()
    return torch.nn.Module()
