"""Decide whether a model's repeated blocks are alike, so that two can be traced and the second copied for the rest."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from nbtools.compat.torch_modules import list_forward_hooks
from nbtools.compat.transformers_models import is_output_hook
from nbtools.conversion.loading.assets import get_config
from nbtools.patching import Patch

TRACED_BLOCKS = 2
"""How many blocks are traced. The first cannot be the template: it owns shared constants, and T5's position bias."""

_INDEX_NAME = re.compile(r"layer|idx|index|block")
_PLAIN = (bool, int, float, str, tuple, list, type(None))


@dataclass(frozen=True)
class BlockStack:
    """A `ModuleList` of repeated blocks, such as `model.layers`."""

    path: str
    depth: int

    def block(self, index: int) -> str:
        """Return the module path of one block."""
        return f"{self.path}.{index}"

    def create_shortening_patch(self, model: torch.nn.Module) -> Patch:
        """Create a patch that leaves only the traced blocks in the list."""
        parent, _, name = self.path.rpartition(".")
        first = torch.nn.ModuleList(model.get_submodule(self.path)[:TRACED_BLOCKS])
        return Patch((model.get_submodule(parent), name), first, "Only the first blocks are traced.")


@dataclass(frozen=True)
class CopyDecision:
    """Whether a stack's blocks are copied, with a note for the export's record."""

    stack: BlockStack | None = None
    """The stack whose later blocks are copied; `None` for a plain trace."""
    notes: tuple[str, ...] = ()


def find_stack(model: torch.nn.Module, within: torch.nn.Module) -> tuple[str, ...]:
    """Find the path of the `ModuleList` with the most weights inside `within`. The tuple is empty if there is none."""
    inside = set(within.modules())
    lists = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and module in inside
    }
    return (max(lists, key=lists.__getitem__),) if lists else ()


def decide_on_copying(model: torch.nn.Module, path: str, fault: str | None) -> CopyDecision:
    """Decide whether to copy the blocks at `path`. `fault` is the error of an earlier attempt, if that failed."""
    stack = BlockStack(path, len(model.get_submodule(path)))
    if stack.depth <= TRACED_BLOCKS:
        return CopyDecision()
    reason = f"copying them did not work. {fault}" if fault else _find_difference(model, stack)
    if reason:
        note = f"Took the plain trace of all {stack.depth} blocks of {path}, because {reason.rstrip('.')}."
        return CopyDecision(None, (note,))
    return CopyDecision(stack, (f"Traced {TRACED_BLOCKS} of the {stack.depth} blocks of {path}; the rest are copies.",))


def _find_difference(model: torch.nn.Module, stack: BlockStack) -> str | None:
    """Describe the first way in which a later block differs from the template. Verification catches any other."""
    template, *later = range(TRACED_BLOCKS - 1, stack.depth)
    for name, value in vars(get_config(model).get_text_config(decoder=True)).items():
        per_block = isinstance(value, list | tuple) and len(value) == stack.depth and _INDEX_NAME.search(name)
        if per_block and any(value[index] != value[template] for index in later):
            return f"the config's {name} is not the same for every block"
    expected = _collect_traits(model.get_submodule(stack.block(template)))
    for index in later:
        found = _collect_traits(model.get_submodule(stack.block(index)))
        for name in {**expected, **found}:
            if not _is_same(name, expected.get(name), found.get(name), index - template):
                return f"{stack.block(index)} differs from {stack.block(template)} in {name}"
    return None


def _collect_traits(block: torch.nn.Module) -> dict[str, Any]:
    """Collect the classes, hooks, weight shapes and public attributes of a block's modules."""
    traits: dict[str, Any] = {}
    for path, module in block.named_modules():
        weights = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        own = {
            "class": type(module),
            "hooks": _list_hooks(module),
            **{name: (weight.shape, weight.dtype) for name, weight in weights},
            **{name: _make_comparable(value) for name, value in vars(module).items() if not name.startswith("_")},
        }
        traits.update({f"{path}.{name}".lstrip("."): value for name, value in own.items()})
    return traits


def _list_hooks(module: torch.nn.Module) -> list[Any]:
    """List a module's hooks, except those with which transformers only collects hidden states."""
    return [hook for hook in list_forward_hooks(module) if not is_output_hook(hook)]


def _make_comparable(value: Any) -> Any:
    """Reduce an attribute to something that is equal between blocks which behave alike."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, _PLAIN):
        return value
    return getattr(value, "__func__", value) if hasattr(value, "__name__") else type(value)


def _is_same(name: str, expected: Any, found: Any, offset: int) -> bool:
    """Compare an attribute of two blocks that are `offset` apart. A layer index may differ by just that."""
    is_layer_index = type(expected) is int and _INDEX_NAME.search(name.rpartition(".")[2])
    return bool(expected == found or (is_layer_index and found == expected + offset))
