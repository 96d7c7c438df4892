"""Whether a stack's blocks are alike, so that two can be traced and the second copied for the rest."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from nbtools.conversion.loading.assets import config_of
from nbtools.patching import Patch

TRACED = 2
"""The first block is no template: it owns constants that the later ones share, and in T5 the position bias."""

_INDEX_NAME = re.compile(r"layer|idx|index|block")
_PLAIN = (bool, int, float, str, tuple, list, type(None))


@dataclass(frozen=True)
class Stack:
    path: str
    depth: int

    def block(self, index: int) -> str:
        return f"{self.path}.{index}"

    def shortened(self, model: Any) -> Patch:
        parent, _, name = self.path.rpartition(".")
        first = torch.nn.ModuleList(model.get_submodule(self.path)[:TRACED])
        return Patch((model.get_submodule(parent), name), first, "Only the first blocks are traced.")


@dataclass(frozen=True)
class Shortcut:
    stack: Stack | None = None
    """The stack whose later blocks are copied; `None` for a plain trace."""
    notes: tuple[str, ...] = ()


def find_stack(model: Any, within: Any) -> tuple[str, ...]:
    """The path of the list of modules that holds the most weights in the module `within`, if it has any list."""
    inside = set(within.modules())
    lists = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and module in inside
    }
    return (max(lists, key=lists.__getitem__),) if lists else ()


def shortcut(model: Any, path: str, fault: str | None) -> Shortcut:
    """Whether to copy the blocks at `path`. `fault` is how an earlier try at that went wrong."""
    stack = Stack(path, len(model.get_submodule(path)))
    if stack.depth <= TRACED:
        return Shortcut()
    if reason := f"copying them did not work. {fault}" if fault else _difference(model, stack):
        note = f"Took the plain trace of all {stack.depth} blocks of {path}, because {reason.rstrip('.')}."
        return Shortcut(None, (note,))
    return Shortcut(stack, (f"Traced {TRACED} of the {stack.depth} blocks of {path}; the rest are copies.",))


def _difference(model: Any, stack: Stack) -> str | None:
    """The first way in which a later block differs from the template. What this misses, verification catches."""
    template, *later = range(TRACED - 1, stack.depth)
    for name, value in vars(config_of(model).get_text_config(decoder=True)).items():
        per_block = isinstance(value, list | tuple) and len(value) == stack.depth and _INDEX_NAME.search(name)
        if per_block and any(value[index] != value[template] for index in later):
            return f"the config's {name} is not the same for every block"
    expected = _traits(model.get_submodule(stack.block(template)))
    for index in later:
        found = _traits(model.get_submodule(stack.block(index)))
        for name in {**expected, **found}:
            if not _is_same(name, expected.get(name), found.get(name), index - template):
                return f"{stack.block(index)} differs from {stack.block(template)} in {name}"
    return None


def _traits(block: Any) -> dict[str, Any]:
    traits: dict[str, Any] = {}
    for path, module in block.named_modules():
        weights = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        own = {
            "class": type(module),
            "hooks": _hooks(module),
            **{name: (weight.shape, weight.dtype) for name, weight in weights},
            **{name: _comparable(value) for name, value in vars(module).items() if not name.startswith("_")},
        }
        traits.update({f"{path}.{name}".lstrip("."): value for name, value in own.items()})
    return traits


def _hooks(module: Any) -> list[Any]:
    """Not those that transformers leaves behind once hidden states were asked for, which only watch."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [hook for hook in hooks if getattr(hook, "__module__", "") != "transformers.utils.output_capturing"]


def _comparable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, _PLAIN):
        return value
    return getattr(value, "__func__", value) if hasattr(value, "__name__") else type(value)


def _is_same(name: str, expected: Any, found: Any, offset: int) -> bool:
    counts_blocks = type(expected) is int and _INDEX_NAME.search(name.rpartition(".")[2])
    return bool(expected == found or (counts_blocks and found == expected + offset))
