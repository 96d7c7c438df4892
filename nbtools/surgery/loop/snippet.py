"""The code that a session prints for running the saved file."""

from __future__ import annotations

import json

from nbtools.bundle.bundle import Bundle
from nbtools.surgery.loop.ports import source_ports
from nbtools.surgery.loop.settings import Settings
from nbtools.surgery.single_file.builder import INT64

_LENGTH = 3


def snippet(bundle: Bundle, settings: Settings) -> str:
    (name, (dtype, dims)), *mask = source_ports(bundle).items()
    variable = "input_ids" if dtype == INT64 else "source"
    if dtype == INT64:
        made = "np.array([[11, 12, 13]], np.int64)  # from the tokenizer"
        made += "" if bundle.text and bundle.text.source else ", padded on the left"
    else:
        shape = (1, *(dim if isinstance(dim, int) else _LENGTH for dim in dims[1:]))
        made = f"np.zeros({shape}, np.float32)  # from the processor"
    feeds = {
        name: variable,
        **{each: f"np.ones({variable}.shape[:2], np.int64)" for each, _ in mask},
        "max_new_tokens": f"np.array({settings.max_new_tokens}, np.int64)",
        **({"seed": "np.array(0, np.int64)"} if settings.do_sample else {}),
    }
    lines = [
        "import numpy as np",
        "import onnxruntime as ort",
        "",
        'session = ort.InferenceSession("model.onnx")',
        f"{variable} = {made}",
        "inputs = {",
        *(f"    {json.dumps(each)}: {value}," for each, value in feeds.items()),
        "}",
        '(sequences,) = session.run(["sequences"], inputs)',
    ]
    return "\n".join(lines)
