"""The plain model inside `torch.compile`, `DataParallel`, a PEFT model or a trainer's mixed precision."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import OptimizedModule

from nbtools.base.errors import explain_errors

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_PEFT_MODELS = ("PeftModel", "PeftMixedModel")


def is_peft_model(module: object) -> bool:
    """By name, since peft is an extra."""
    return any(kind.__name__ in _PEFT_MODELS and kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _inner_of(module: torch.nn.Module) -> torch.nn.Module | None:
    if isinstance(module, OptimizedModule):
        return module._orig_mod
    return module.module if isinstance(module, _PARALLEL) else None


def _peel(model: torch.nn.Module) -> torch.nn.Module:
    return model if (inner := _inner_of(model)) is None else _peel(inner)


def _wraps_forward(module: torch.nn.Module) -> bool:
    """`module.forward = torch.compile(module.forward)`, or accelerate's autocast around it."""
    own = vars(module)
    return "_original_forward" in own or hasattr(own.get("forward"), "_torchdynamo_orig_callable")


def _list_wrapped(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for module in model.modules():
        if _inner_of(module) is not None or _wraps_forward(module) or module._compiled_call_impl is not None:
            yield module


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """Without the wrappers that change how it runs and not what it computes. A copy, if some lie inside it."""
    model = _peel(model)
    if next(_list_wrapped(model), None) is None:
        return model
    # A copy is made without what `module.compile()` has added.
    model = replace_modules(copy_modules(model), _inner_of)
    for module in model.modules():
        if _wraps_forward(module):
            _restore_forward(module)
    return model


def _restore_forward(module: torch.nn.Module) -> None:
    original = vars(module).pop("_original_forward", None) or module.forward
    while hasattr(original, "_torchdynamo_orig_callable"):
        original = original._torchdynamo_orig_callable
    del module.forward
    # The wrapper's method is still bound to the module that was copied.
    function = getattr(original, "__func__", None)
    if function is not type(module).forward:
        module.forward = original if function is None else function.__get__(module)


def copy_modules(model: torch.nn.Module) -> torch.nn.Module:
    """New modules and parameters on the same memory, so that the copy costs none."""
    shared = {id(each): torch.nn.Parameter(each.data, each.requires_grad) for each in model.parameters()}
    with explain_errors(f"This {type(model).__name__} cannot be copied", "Pass the plain model that is inside it."):
        return copy.deepcopy(model, shared)


def replace_modules(model: torch.nn.Module, replace: Callable[[Any], torch.nn.Module | None]) -> torch.nn.Module:
    """In place and from the outside in. `replace` gives `None` for a module that stays."""
    done: dict[torch.nn.Module, torch.nn.Module] = {}

    def visit(module: torch.nn.Module) -> torch.nn.Module:
        if module not in done:
            other = replace(module)
            done[module] = module if other is None else visit(other)
            if other is None:
                # Not `named_children`, which leaves out a module's second name.
                module._modules.update(
                    {name: visit(each) for name, each in module._modules.items() if each is not None}
                )
        return done[module]

    return visit(model)
