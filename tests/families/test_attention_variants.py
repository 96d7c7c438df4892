"""Latent attention and attention sinks: `optimize()` gives both a KV cache that is written in place."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.state import CacheLayout
from nbtools.graph.values import dims_of
from tests.models import assert_close, batch, exported, logits_of


def assert_same_tokens(session, model, beams=1):
    settings = {**batch(2, 11, padded=True), "num_beams": beams, "max_new_tokens": 6}
    np.testing.assert_array_equal(session.generate(**settings).sequences, model.generate(**settings))


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_optimize_gives_a_shared_buffer_and_pytorchs_numbers(name):
    model, session = exported(name)
    session.optimize()
    assert session.bundle.cache.layout == CacheLayout.SHARED
    inputs = batch(3, 19)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    assert_same_tokens(session, model, beams=2)
    session.apply(S.static_cache(slots=2, max_length=24))
    assert_same_tokens(session, model)


def test_absorbed_latents_are_cached_for_one_head_and_never_expanded():
    model, session = exported("deepseek_v3")
    session.apply(S.absorb_latents())
    graph = session.bundle["decoder"].graph
    assert {tuple(dims_of(value)[1::2]) for value in graph.inputs if "past_key" in value.name} == {(1, 16 + 8)}
    assert not [name for name in graph.initializers if name.endswith("kv_b_proj.weight")]
    assert_same_tokens(session, model)


def test_kernels_without_sinks_refuse_them():
    _, session = exported("gpt_oss")
    assert not session.preview(S.multi_head_attention()).matched
    for surgery in (S.indirect_cache(), S.static_cache(slots=1, max_length=8)):
        with pytest.raises(nb.Error, match="attention sinks"):
            session.apply(surgery)
