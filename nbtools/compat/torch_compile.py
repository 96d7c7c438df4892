"""Recognize and undo what `torch.compile` and accelerate's mixed precision put around a module."""

from __future__ import annotations

import torch
from torch._dynamo import OptimizedModule


def get_uncompiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module inside the result of `torch.compile(module)`, or `None` for any other module."""
    return module._orig_mod if isinstance(module, OptimizedModule) else None


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Check whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def has_wrapped_forward(module: torch.nn.Module) -> bool:
    """Check for `module.forward = torch.compile(module.forward)`, or for accelerate's autocast around `forward`."""
    own = vars(module)
    return "_original_forward" in own or hasattr(own.get("forward"), "_torchdynamo_orig_callable")


def restore_forward(module: torch.nn.Module) -> None:
    """Remove the wrappers that `has_wrapped_forward` finds, in place."""
    original = vars(module).pop("_original_forward", None) or module.forward
    while hasattr(original, "_torchdynamo_orig_callable"):
        original = original._torchdynamo_orig_callable
    del module.forward
    # If `module` is a copy, the wrapped method is still bound to the original, so bind it again.
    function = getattr(original, "__func__", None)
    if function is not type(module).forward:
        module.forward = original if function is None else function.__get__(module)
