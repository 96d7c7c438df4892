"""SpeechT5's vocoder, which is a model of its own."""

from __future__ import annotations

import copy
import os
from typing import Any

import transformers

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Origin
from nbtools.compat.torch_modules import detach_child_table
from nbtools.conversion.family import Family
from nbtools.conversion.loading.model import load
from nbtools.conversion.options import Options


class _VocoderFamily(Family):
    """Lets the usual loader load a vocoder."""

    def claims(self, source: Any, options: Options) -> bool:
        """Claim any source, since the model type in the config differs between checkpoints."""
        return True


def attach_vocoder(model: Any, source: Any, options: Options) -> Any:
    """Return a shallow copy of `model` with the vocoder `source` as one more submodule. `model` is unchanged."""
    kind = transformers.SpeechT5HifiGan
    if not isinstance(source, str | os.PathLike | kind):
        raise Error(f"vocoder= takes a SpeechT5HifiGan, or the hub id or folder of one; not {type(source).__name__}.")
    unused: dict[str, Any] = dict.fromkeys(("matches", "plan", "patches", "tiny"))
    family = _VocoderFamily(
        name="vocoder", tasks=("",), auto_class=kind, load_processor=lambda *_, **__: None, **unused
    )
    loaded = load(source, options, [family])
    if (taken := loaded.model.config.model_in_dim) != (made := model.config.num_mel_bins):
        raise Error(f"The vocoder reads {taken} mel bins, and the model makes {made}. Pass the vocoder made for it.")
    joined = copy.copy(model)
    vars(joined).pop("vocoder", None)
    detach_child_table(joined)
    joined.vocoder = loaded.model
    joined.vocoder_origin = loaded.origin
    return joined


def get_vocoder_origin(model: Any) -> Origin:
    """Return where the attached vocoder came from. It is empty if there is none."""
    return getattr(model, "vocoder_origin", Origin())
