"""Get the plain model out of `torch.compile`, `DataParallel` or a trainer's mixed precision, without changing it."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch

from nbtools.base.errors import explain_errors
from nbtools.compat import torch_compile
from nbtools.compat.torch_modules import get_child_table

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_PEFT_MODELS = ("PeftModel", "PeftMixedModel")


def is_peft_model(module: object) -> bool:
    """Check for a PEFT wrapper by its class name, since peft may not be installed."""
    return any(kind.__name__ in _PEFT_MODELS and kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _get_inner_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module that a compile or parallel wrapper holds, or `None` if `module` is no such wrapper."""
    return module.module if isinstance(module, _PARALLEL) else torch_compile.get_uncompiled_module(module)


def _is_wrapped(module: torch.nn.Module) -> bool:
    is_wrapper = _get_inner_module(module) is not None
    return is_wrapper or torch_compile.has_wrapped_forward(module) or torch_compile.is_compiled_in_place(module)


def _remove_outer_wrappers(model: torch.nn.Module) -> torch.nn.Module:
    return model if (inner := _get_inner_module(model)) is None else _remove_outer_wrappers(inner)


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """Remove the wrappers that change how a model runs but not what it computes. Copy it if some are inside it."""
    model = _remove_outer_wrappers(model)
    if not any(map(_is_wrapped, model.modules())):
        return model
    # Copying a module drops what `module.compile()` has added to it.
    model = replace_modules(copy_modules(model), _get_inner_module)
    for module in model.modules():
        if torch_compile.has_wrapped_forward(module):
            torch_compile.restore_forward(module)
    return model


def copy_modules(model: torch.nn.Module) -> torch.nn.Module:
    """Copy the modules and parameter objects, but share the weights' memory."""
    shared = {id(each): torch.nn.Parameter(each.data, each.requires_grad) for each in model.parameters()}
    with explain_errors(f"This {type(model).__name__} cannot be copied", "Pass the plain model that is inside it."):
        return copy.deepcopy(model, shared)


def replace_modules(
    model: torch.nn.Module, replace: Callable[[torch.nn.Module], torch.nn.Module | None]
) -> torch.nn.Module:
    """Replace modules in place, from the outside in. `replace` returns `None` for a module that stays."""
    done: dict[torch.nn.Module, torch.nn.Module] = {}

    def visit(module: torch.nn.Module) -> torch.nn.Module:
        if module not in done:
            other = replace(module)
            done[module] = module if other is None else visit(other)
            if other is None:
                children = get_child_table(module)
                children.update({name: visit(each) for name, each in children.items() if each is not None})
        return done[module]

    return visit(model)
