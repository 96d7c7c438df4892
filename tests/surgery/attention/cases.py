"""The models and the checks that the tests of all the caches share."""

from functools import cache

import numpy as np

import nbtools as nb
from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.session.workspace import Workspace
from tests.models import assert_close, batch, exported, logits_of, prompts_for, source_for

# What the tiny models lack. The fused rotary embedding needs a head size of 16.
_EXTRA_MODELS = {
    "wide": lambda: nb.tiny("mistral", head_dim=16, num_hidden_layers=2),
    "partial": lambda: build_tiny_decoder(
        "gpt_neox", num_attention_heads=1, num_hidden_layers=2, rope_parameters={"partial_rotary_factor": 0.5}
    ),
    # Twelve heads give slopes that bfloat16 rounds, and a head size of 4.
    "alibi": lambda: nb.tiny(
        "falcon", alibi=True, multi_query=False, hidden_size=48, num_attention_heads=12, num_hidden_layers=2
    ),
    "bloom": lambda: build_tiny_decoder("bloom", num_hidden_layers=2),
    # Capped scores, low enough to matter, and a window in every other layer.
    "capped": lambda: build_tiny_decoder(
        "gemma2", num_hidden_layers=2, num_key_value_heads=2, head_dim=16, sliding_window=8, attn_logit_softcapping=0.5
    ),
}
DECODERS = ["gpt2", "llama", "opt", "mistral", "falcon", "wide", "partial", "alibi", "bloom", "llama@18"]
MODELS = [*DECODERS, "t5", "bart", "whisper", "trocr", "pix2struct"]


def opened(name, *surgeries):
    """Return a model and a session on it after `surgeries`. Each has to change it, or nothing new would be tested."""
    if name in _EXTRA_MODELS:
        model, bundle = _export_extra_model(name)
        session = nb.Session(bundle, Workspace(bundle, model))
    else:
        name, _, opset = name.partition("@")
        model, session = exported(name, **({"opset": int(opset)} if opset else {}))
    session.configure(threads=1)
    for surgery in surgeries:
        step = session.apply(surgery)
        assert step.matched or step.diff, str(step)
    return model, session


@cache
def _export_extra_model(name):
    model = _EXTRA_MODELS[name]()
    return model, nb.export(model).bundle


def nodes_of(session, op_type, part="decoder"):
    return [node for node in session.bundle[part].graph if node.op_type == op_type]


def assert_generates_the_same(model, session):
    """Generate from padded prompts, beyond Mistral's window. Banning repeats keeps greedy search from hiding a bug."""
    for beams in (1, 3):
        arguments = {**prompts_for(model, 3), "num_beams": beams, "max_new_tokens": 9, "no_repeat_ngram_size": 2}
        assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


def assert_runs_the_same(model, session):
    """Compare the logits of one run, and of several runs that pass the KV cache along."""
    ids = batch(2, 13)["input_ids"]
    source, keyword = (
        (source_for(model, 2), "decoder_input_ids") if model.config.is_encoder_decoder else ({}, "input_ids")
    )
    expected = logits_of(model, **source, **{keyword: ids})
    assert_close(session.run(**source, **{keyword: ids})["logits"], expected)
    pieces, cache = [], None
    for piece in (ids[:, :9], ids[:, 9:12], ids[:, 12:]):
        result = session.run(**source, **{keyword: piece}, cache=cache, use_cache=True)
        pieces, cache = [*pieces, result["logits"]], result["cache"]
    assert_close(np.concatenate(pieces, axis=1), expected)
