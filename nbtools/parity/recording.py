"""What each module of a PyTorch model takes and gives during one trial."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nbtools.base import progress
from nbtools.parity.rows import Rows
from nbtools.parity.trial import Trial


@dataclass(frozen=True, eq=False)
class Call:
    paths: tuple[str, ...]
    """A module that the model holds in several places, such as a shared embedding, has several."""
    is_leaf: bool
    start: int
    """How many calls had ended when this one began."""
    inputs: tuple[Rows, ...]
    output: Rows
    others: tuple[Rows, ...]
    """Its further outputs."""
    unbiased: Rows | None
    """The output less the module's bias, which a fusion may have moved into the next kernel."""


def record(trial: Trial) -> list[Call]:
    """The calls in the order in which they end, so a module comes after those inside it."""
    paths: dict[int, list[str]] = defaultdict(list)
    for path, module in trial.model.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    calls, entered, thread = list[Call](), list[tuple[int, tuple[Rows, ...]]](), threading.get_ident()

    def rows(tensor: Any) -> Rows:
        return Rows.of(tensor.detach().float().cpu().numpy(), trial.masks)

    def enter(module: Any, arguments: Any) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            progress.report(f"running {paths[id(module)][0] or 'PyTorch'}")
            entered.append((len(calls), tuple(map(rows, _floats(arguments)))))

    def leave(module: Any, _: Any, result: Any) -> None:
        if id(module) not in paths or threading.get_ident() != thread:
            return
        (start, inputs), outputs = entered.pop(), list(_floats(result))
        if outputs:
            bias = getattr(module, "bias", None)
            has_bias = isinstance(bias, torch.Tensor) and bias.shape == outputs[0].shape[-1:]
            first, *others = map(rows, outputs)
            unbiased = rows(outputs[0] - bias) if has_bias else None
            is_leaf = not any(module.children())
            calls.append(Call(tuple(paths[id(module)]), is_leaf, start, inputs, first, tuple(others), unbiased))

    # These hooks are global, so that the user's modules stay untouched.
    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        trial.expected()
    return calls


def _floats(result: Any) -> Iterator[Any]:
    if isinstance(result, torch.Tensor):
        if result.is_floating_point() and result.numel():
            yield result
    elif isinstance(result, Mapping | tuple | list):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from _floats(each)
