"""SpeechT5's vocoder, which is a model of its own, and the prenet's dropout, which never switches off."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Origin
from nbtools.conversion.family import Family
from nbtools.conversion.loading import load
from nbtools.conversion.options import Options
from nbtools.patching import Patch


class _Vocoders(Family):
    def claims(self, source: Any, options: Options) -> bool:
        """Without a look at the config, whose model type differs between checkpoints."""
        return True


def with_vocoder(model: Any, source: Any, options: Options) -> Any:
    """A stand-in that shares all of `model`, and has the vocoder as one more child. `model` stays as it is."""
    kind = transformers.SpeechT5HifiGan
    if not isinstance(source, str | os.PathLike | kind):
        raise Error(f"vocoder= takes a SpeechT5HifiGan, or the hub id or folder of one; not {type(source).__name__}.")
    unused: dict[str, Any] = dict.fromkeys(("matches", "plan", "patches", "tiny"))
    family = _Vocoders(name="vocoder", tasks=("",), auto_class=kind, load_processor=lambda *_, **__: None, **unused)
    loaded = load(source, options, [family])
    if (taken := loaded.model.config.model_in_dim) != (made := model.config.num_mel_bins):
        raise Error(f"The vocoder reads {taken} mel bins, and the model makes {made}. Pass the vocoder made for it.")
    joined = copy.copy(model)
    vars(joined).pop("vocoder", None)
    vars(joined).update(_modules={**model._modules, "vocoder": loaded.model}, vocoder_origin=loaded.origin)
    return joined


def vocoder_origin(model: Any) -> Origin:
    return getattr(model, "vocoder_origin", Origin())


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
