"""Keep `len(tensor)` and `int(size)` symbolic in transformers' code. Python's own give a number, which freezes it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import vision_utils


def _measure(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


class _LikeInt(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int)

    def __call__(cls, number: Any = 0, *args: Any) -> Any:
        if isinstance(number, torch.Tensor) and not number.is_floating_point():
            number = number.item()
        return number if isinstance(number, torch.SymInt) else int(number, *args)


def keep_len_symbolic(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Shadow `len` in each file of transformers that defines one of the model's modules."""
    return _shadow("len", _measure, _list_sources(model))


def keep_int_symbolic(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Shadow `int` there too, and in the helpers for images. It is for a graph that reads sizes from values."""
    return _shadow("int", _LikeInt("int", (), {}), [*_list_sources(model), vars(vision_utils)])


def _list_sources(model: torch.nn.Module) -> list[dict[str, Any]]:
    names = {type(module).__module__ for module in model.modules()}
    return [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]


@contextmanager
def _shadow(builtin: str, replacement: Any, sources: list[dict[str, Any]]) -> Iterator[None]:
    shadowed = [source for source in sources if builtin not in source]
    try:
        for source in shadowed:
            source[builtin] = replacement
        yield
    finally:
        for source in shadowed:
            source.pop(builtin, None)
