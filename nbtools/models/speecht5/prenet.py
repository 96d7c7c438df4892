"""SpeechT5's prenet drops units at inference too. To trace it or to compare with it, its mask has to be given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nbtools.compat.audio_models import PRENET_DROPOUT
from nbtools.patching import Patch


def patch_dropout(model: Any, mask: torch.Tensor) -> Patch:
    """Make the prenet's dropout use `mask`, of shape (layers, positions, units), in place of a random one."""
    prenet = model.speecht5.decoder.prenet
    masked = partial(_apply_dropout, getattr(prenet, PRENET_DROPOUT), itertools.cycle(mask.unbind()))
    return Patch((prenet, PRENET_DROPOUT), masked, "Two runs agree only under the same dropout.")


def _apply_dropout(
    dropout: Any, layers: Iterator[torch.Tensor], states: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    mask = next(layers)
    with _FixedBernoulli(mask if torch.compiler.is_exporting() else mask[: states.shape[1]]):
        return dropout(states, *args, **kwargs)


class _FixedBernoulli(torch.overrides.TorchFunctionMode):
    """Replaces only the result of `torch.bernoulli`, so that the model's own code still applies and scales it."""

    def __init__(self, mask: torch.Tensor) -> None:
        super().__init__()
        self._mask = mask

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._mask if function is torch.bernoulli else function(*args, **(kwargs or {}))
