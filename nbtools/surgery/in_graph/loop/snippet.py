"""The code that a session prints for running the saved file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from nbtools.bundle.bundle import Bundle
from nbtools.models.whisper.prompt import FEATURES_COMMENT
from nbtools.surgery.builder import INT64
from nbtools.surgery.in_graph.lengths import default_length
from nbtools.surgery.in_graph.loop.ports import source_ports

_LENGTH = 3


def snippet(bundle: Bundle, settings: Mapping[str, Any], decoder_prompt: list[int] | None) -> str:
    """`settings` are the surgery's over the model's. `decoder_prompt` is the default one of an encoder-decoder."""
    (name, (dtype, dims)), *mask = source_ports(bundle).items()
    variable = "input_ids" if dtype == INT64 else "source"
    if dtype == INT64:
        made = "np.array([[11, 12, 13]], np.int64)  # from the tokenizer"
        made += "" if decoder_prompt else ", padded on the left"
    else:
        shape = (1, *(dim if isinstance(dim, int) else _LENGTH for dim in dims[1:]))
        made = f"np.zeros({shape}, np.float32)  # "
        made += FEATURES_COMMENT if name == "input_features" else "from the processor"
    feeds = {
        name: variable,
        **{each: each for each, _ in mask},
        "max_new_tokens": f"np.array({_new_tokens(bundle, settings, decoder_prompt)}, np.int64)",
        **({"seed": f"np.array({settings.get('seed') or 0}, np.int64)"} if settings["do_sample"] else {}),
    }
    lines = [
        "import numpy as np",
        "import onnxruntime as ort",
        "",
        'session = ort.InferenceSession("model.onnx")',
        f"{variable} = {made}",
        *(f"{each} = np.ones({variable}.shape[:2], np.int64)  # likewise, with 0 for padding" for each, _ in mask),
        "inputs = {",
        *(f"    {json.dumps(each)}: {value}," for each, value in feeds.items()),
        "}",
        '(sequences,) = session.run(["sequences"], inputs)',
    ]
    return "\n".join(lines)


def _new_tokens(bundle: Bundle, settings: Mapping[str, Any], decoder_prompt: list[int] | None) -> str:
    width = len(decoder_prompt) if decoder_prompt else _LENGTH
    limit = default_length(settings, bundle.text_spec, width)
    if limit.includes_prompt and not decoder_prompt:
        return f"{limit.tokens} - input_ids.shape[1]"
    return str(limit.total(width) - width)
