"""SpeechT5's prenet drops units at inference too. To trace it or to compare with it, its mask has to be given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nbtools.patching import Patch


def injected_mask(model: Any, mask: Any) -> Patch:
    """Makes the prenet's dropout use `mask`, of (layer, position, unit), in place of a draw."""
    prenet = model.speecht5.decoder.prenet
    masked = partial(_masked, prenet._consistent_dropout, itertools.cycle(mask.unbind()))
    return Patch((prenet, "_consistent_dropout"), masked, "Two runs agree only under the same dropout.")


def _masked(dropout: Any, layers: Iterator[Any], states: Any, *args: Any, **kwargs: Any) -> Any:
    mask = next(layers)
    with _Drawing(mask if torch.compiler.is_exporting() else mask[: states.shape[1]]):
        return dropout(states, *args, **kwargs)


class _Drawing(torch.overrides.TorchFunctionMode):
    """Only the draw is replaced, so that the model's own code still applies and scales it."""

    def __init__(self, mask: Any) -> None:
        super().__init__()
        self._mask = mask

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._mask if function is torch.bernoulli else function(*args, **(kwargs or {}))
