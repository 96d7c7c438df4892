"""Tiny models whose RoPE changes after 16 positions, and the forms of KV cache that they are tried in."""

from functools import cache

import nbtools as nb
from nbtools import surgery as S
from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.session.workspace import Workspace

THRESHOLD = 16
FORMS = {
    "fresh": lambda session: None,
    "optimized": lambda session: session.optimize(),
    "indirect": lambda session: session.apply(S.indirect_cache()),
    "static": lambda session: session.apply(S.static_cache(slots=6, max_length=48)),
    "split": lambda session: (session.apply(S.last_token_logits()), session.apply(S.split_prefill())),
}
_SIZES = {"num_key_value_heads": 2, "num_hidden_layers": 2, "eos_token_id": None}


def build_phi3():
    factors = {"factor": 16.0, "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 6.0, 8.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": THRESHOLD, **factors}
    return build_tiny_decoder("phi3", original_max_position_embeddings=THRESHOLD, rope_parameters=rope, **_SIZES)


def build_dynamic_llama():
    """With heads of 16, for which GroupQueryAttention takes over the rotation."""
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    return build_tiny_decoder("llama", max_position_embeddings=THRESHOLD, rope_parameters=rope, head_dim=16, **_SIZES)


BUILDERS = {"longrope": build_phi3, "dynamic": build_dynamic_llama}


@cache
def _export(kind):
    return nb.export(BUILDERS[kind]()).bundle


def exported_rope(kind):
    bundle = _export(kind)
    return nb.Session(bundle, Workspace(bundle, BUILDERS[kind]()))
