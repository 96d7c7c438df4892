"""Sort a model's repeated blocks into kinds, so that one of each kind can be traced and then copied for the rest."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbtools.compat.torch_modules import list_forward_hooks
from nbtools.compat.transformers_models import is_output_hook
from nbtools.conversion.loading.assets import get_config
from nbtools.conversion.mapped_weights import count_parameters
from nbtools.patching import Patch

_INDEX_NAME = re.compile(r"layer|idx|index|block")
# Stochastic depth gives each block its own rate, which has no effect at inference.
_DROP_RATE = re.compile(r"drop_(prob|path_rate)$")
_PLAIN = (bool, int, float, str, tuple, list, type(None))


@dataclass(frozen=True)
class BlockStack:
    """A `ModuleList` of repeated blocks, such as `model.layers`."""

    path: str
    templates: tuple[int, ...]
    """For each block, the block that it is a copy of, or its own index if it is traced. The first block is never
    copied: it owns shared constants, and T5's position bias."""

    @property
    def traced(self) -> list[int]:
        """The indices of the blocks that are traced."""
        return sorted(set(self.templates))

    def block(self, index: int) -> str:
        """Return the module path of one block."""
        return f"{self.path}.{index}"

    def create_shortening_patches(self, model: torch.nn.Module) -> list[Patch]:
        """Create patches under which only the traced blocks run.

        The list is cut after the last of them. A block between two of them keeps its place, since the model looks up
        masks and cache layers by position, and returns what the block before it returned.
        """
        parent, _, name = self.path.rpartition(".")
        kept = torch.nn.ModuleList(model.get_submodule(self.path)[: self.traced[-1] + 1])
        latest: list[Any] = []

        def remember_result(forward: Callable[..., Any]) -> Callable[..., Any]:
            def run(_block: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
                latest[:] = [forward(*args, **kwargs)]
                return latest[0]

            return run

        reason = "Only one block of each kind is traced."
        patches = [Patch((model.get_submodule(parent), name), kept, reason)]
        for index, block in enumerate(kept):
            label = f"skip_{self.block(index)}"
            if index not in self.traced:
                patches.append(Patch((block, "forward"), lambda *_, **__: latest[0], reason, name=label))
            elif index + 1 < len(kept) and index + 1 not in self.traced:
                patches.append(Patch((block, "forward"), remember_result(block.forward), reason, name=label))
        return patches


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
        path: count_parameters(module)
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and module in inside
    }
    return (max(lists, key=lists.__getitem__),) if lists else ()


def decide_on_copying(model: torch.nn.Module, path: str, fault: str | None) -> CopyDecision:
    """Decide whether to copy the blocks at `path`. `fault` is the error of an earlier attempt, if that failed."""
    blocks = model.get_submodule(path)
    if len(blocks) <= 2:
        return CopyDecision()
    kinds = [{**_collect_settings(model, index, len(blocks)), **_collect_traits(b)} for index, b in enumerate(blocks)]
    templates = [0]
    for index in range(1, len(blocks)):
        earlier = sorted(set(templates[1:]))
        alike = (other for other in earlier if not _find_difference(kinds[other], kinds[index], index - other))
        templates.append(next(alike, index))
    stack = BlockStack(path, tuple(templates))
    if fault:
        reason = f"copying them did not work. {fault}"
    elif len(stack.traced) == len(blocks):
        difference = _find_difference(kinds[1], kinds[2], 1)
        reason = f"no two after the first are alike: {stack.block(2)} differs from {stack.block(1)} in {difference}"
    else:
        note = f"Traced {len(stack.traced)} of the {len(blocks)} blocks of {path}; the rest are copies."
        return CopyDecision(stack, (note,))
    note = f"Took the plain trace of all {len(blocks)} blocks of {path}, because {reason.rstrip('.')}."
    return CopyDecision(None, (note,))


def _find_difference(expected: dict[str, Any], found: dict[str, Any], offset: int) -> str | None:
    """Name the first trait in which two blocks differ. Verification catches a difference that no trait shows."""
    names = {**expected, **found}
    return next((name for name in names if not _is_same(name, expected.get(name), found.get(name), offset)), None)


def _collect_settings(model: torch.nn.Module, index: int, depth: int) -> dict[str, Any]:
    """Collect one block's entries in the config's per-layer lists, such as `layer_types`."""
    return {
        # In a tuple, so that a number is not taken for a layer index.
        f"the config's {name}": (value[index],)
        for name, value in vars(get_config(model).get_text_config(decoder=True)).items()
        if isinstance(value, list | tuple) and len(value) == depth and _INDEX_NAME.search(name)
    }


def _collect_traits(block: torch.nn.Module) -> dict[str, Any]:
    """Collect the classes, hooks, weight shapes and public attributes of a block's modules."""
    traits: dict[str, Any] = {}
    for path, module in block.named_modules():
        weights = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        own = {
            "class": type(module),
            "hooks": _list_hooks(module),
            **{name: (weight.shape, weight.dtype) for name, weight in weights},
            **{name: _make_comparable(value) for name, value in vars(module).items() if _may_matter(name)},
        }
        traits.update({f"{path}.{name}".lstrip("."): value for name, value in own.items()})
    return traits


def _may_matter(attribute: str) -> bool:
    return not attribute.startswith("_") and not _DROP_RATE.match(attribute)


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
