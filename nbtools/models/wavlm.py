"""WavLM: Wav2Vec2 with a gated relative position bias, and its heads for text, labels and speakers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from nbtools.conversion.options import Options
from nbtools.conversion.plan import SAMPLES, Case, Plan
from nbtools.models import wav2vec2

_TINY_CONFIG: dict[str, Any] = {
    "num_buckets": 16,
    "max_bucket_distance": 40,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
}
_TINY_XVECTOR_CONFIG: dict[str, Any] = {
    "tdnn_dim": (16, 16),
    "tdnn_kernel": (3, 3),
    "tdnn_dilation": (1, 2),
    "xvector_output_dim": 16,
}


def plan(model: Any, options: Options) -> Plan:
    """Plan as for Wav2Vec2, with one test case long enough to reach the bias's logarithmic buckets."""
    general = wav2vec2.plan(model, options)
    (part,) = general.parts
    frames = model.config.num_buckets // 4 + 8
    far = Case({**part.checks[1].sizes, SAMPLES: part.least[SAMPLES] + frames * model.config.inputs_to_logits_ratio})
    return replace(general, parts=(replace(part, checks=(*part.checks, far)),))


_build_tiny = partial(wav2vec2.build_tiny, "wavlm", **_TINY_CONFIG)

FAMILY = replace(
    wav2vec2.FAMILY,
    name="wavlm",
    matches=wav2vec2.match_model_types("wavlm"),
    plan=plan,
    tiny={
        "wavlm": _build_tiny,
        "wavlm-classification": partial(_build_tiny, "audio-classification", num_labels=5),
        "wavlm-xvector": partial(_build_tiny, "audio-xvector", **_TINY_XVECTOR_CONFIG),
    },
)
