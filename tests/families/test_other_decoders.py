"""Decoders with sparse attention, shared keys, complex rotations, or state that they keep in their own way."""

from functools import cache

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.models.common.shrunk_models import build_shrunk_model
from nbtools.session.workspace import Workspace
from tests.models import batch, op_types

_DENSE = {"mlp_layer_types": ["dense"], "num_hidden_layers": 1}
# The settings that keep each one quick, and the entries that its state has beside keys and values.
MODELS = {
    "deepseek_v32": ({"mlp_layer_types": ["dense"] * 3, "num_hidden_layers": 3}, {"compressed.indexer"}),
    "qwen4_text": ({"layer_types": ["indexed_attention"]}, {"compressed.indexer", "tail.indexer"}),
    "inkling_text": (_DENSE, {"convolution", "convolution.1", "convolution.2", "convolution.3"}),
    "kimi_linear": (
        {
            **_DENSE,
            "layer_types": ["linear_attention", "full_attention"],
            "num_hidden_layers": 2,
            "mlp_layer_types": ["dense"] * 2,
        },
        {"convolution", "recurrent"},
    ),
    "recurrent_gemma": ({}, {"convolution", "recurrent"}),
    "zamba": ({}, {"convolution", "recurrent"}),
    "minimax": ({}, {"recurrent"}),
    "xlstm": ({"num_hidden_layers": 1, "num_blocks": 1}, {"recurrent", "recurrent.1", "recurrent.2"}),
    "llama4_text": ({}, set()),
    "dbrx": ({"n_layers": 1}, set()),
    "rembert": ({"num_hidden_layers": 1}, set()),
    "gemma4_text": ({"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}, set()),
}


@cache
def export(name):
    model = build_shrunk_model(name, "causal", **MODELS[name][0])
    return model, nb.export(model).bundle


def start_session(name):
    model, bundle = export(name)
    return model, nb.Session(bundle, Workspace(bundle, model))


def assert_same_tokens(model, session, **settings):
    # Longer than the windows and than an indexer's budget, and with rows whose groups of tokens end at other steps.
    prompts = batch(3, 19, padded=True)
    expected = model.generate(**prompts, max_new_tokens=7, **settings)
    np.testing.assert_array_equal(session.generate(**prompts, max_new_tokens=7, **settings).sequences, expected)


@pytest.mark.parametrize("name", MODELS)
def test_it_has_its_state_as_inputs_and_finds_pytorchs_tokens(name):
    model, session = start_session(name)
    entries = {state.entry for state in session.bundle.cache.states}
    assert entries and entries - {"key", "value"} == MODELS[name][1]
    session.optimize()
    assert_same_tokens(model, session)
    if name not in ("recurrent_gemma", "minimax", "xlstm"):  # PyTorch's beam search does not reorder their state.
        assert_same_tokens(model, session, num_beams=3)


def test_labelled_states_are_saved_and_loaded(tmp_path):
    model, session = start_session("qwen4_text")
    assert "past_key_values.0.tail.indexer" in session.bundle.ports["decoder"]
    assert_same_tokens(model, nb.load(session.save(tmp_path)))


def test_blocks_with_an_indexer_are_copied():
    assert "Traced 2 of the 3 blocks" in " ".join(start_session("deepseek_v32")[1].record.notes)


def test_a_decay_for_each_channel_goes_into_the_kernel():
    _, session = start_session("kimi_linear")
    session.apply(S.fuse_recurrence())
    assert "LinearAttention" in op_types(session)


def test_a_layer_that_shares_keys_reads_only_the_filled_part_of_a_buffer():
    model, session = start_session("gemma4_text")
    session.apply(S.shared_buffer(max_length=64))
    assert len(session.bundle.cache.states) == 2
    assert_same_tokens(model, session)
    for surgery in (S.indirect_cache(), S.static_cache(max_length=64)):
        with pytest.raises(nb.Error, match="cannot rewrite"):
            session.apply(surgery)
