"""Decoders with convolution or recurrent state."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from tests.architectures import RECURRENT
from tests.models import altered, batch, build_tiny, exported, logits_of, op_types

# The second is longer than a chunk of every model here.
PROMPTS = [batch(3, 6, padded=True), batch(2, 70, padded=True)]
WITHOUT_A_KERNEL = ("mamba", "falcon_mamba", "jamba", "lfm2")


def assert_same_tokens(model, session, **settings):
    for prompts in PROMPTS:
        expected = model.generate(**prompts, max_new_tokens=8, **settings)
        np.testing.assert_array_equal(session.generate(**prompts, max_new_tokens=8, **settings).sequences, expected)


@pytest.mark.quick(name=["mamba2"])
@pytest.mark.parametrize("name", RECURRENT)
def test_greedy_search_and_beams_find_pytorchs_tokens_fresh_and_optimized(name):
    model, session = exported(name)
    assert not session.bundle.cache.is_attention_only
    assert not [node for node in session.bundle["decoder"].graph.all_nodes() if node.domain]
    for _ in range(2):
        assert_same_tokens(model, session)
        assert_same_tokens(model, session, num_beams=3)
        session.optimize()
    kinds = {state.kind for state in session.bundle.cache.states}
    assert ("LinearAttention" in op_types(session)) == (name not in WITHOUT_A_KERNEL)
    assert "CausalConvWithState" in op_types(session) and "Conv" not in op_types(session)
    assert ("GroupQueryAttention" in op_types(session)) == ("kv" in kinds)
    assert session.parity().finding == "rounding"


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_the_state_does_not_grow_and_carries_over_several_tokens(name):
    model, session = exported(name)
    ids, decoder, sizes = batch(2, 40)["input_ids"], Decoder(Engine(session.bundle, RuntimeOptions())), set()
    pieces = []
    for end in (1, 3, 30, 31, 40):
        pieces.append(decoder.step(ids[:, decoder.length : end].numpy()))
        sizes.add(sum(array.size for array in decoder.cache.values()))
    assert len(sizes) == 1
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), logits_of(model, input_ids=ids), atol=1e-4)


@pytest.mark.parametrize("name", ["jamba", "qwen3_5_text"])
def test_a_single_file_searches_with_the_state_inside(name, tmp_path):
    model, session = exported(name)
    session.apply(S.generation_loop(num_beams=3))
    assert_same_tokens(model, nb.load(session.save(tmp_path)), num_beams=3)


@pytest.mark.parametrize(("name", "module"), [("mamba", "backbone.layers.2.mixer"), ("bamba", "model.layers.2.mamba")])
def test_parity_finds_a_fault_in_the_recurrence_and_locate_names_its_layer(name, module):
    model, session = exported(name)
    parity = session.parity(reference=altered(model, f"{module}.A_log", lambda weight: weight + 1))
    assert (parity.finding, parity.locate().module) == ("broken", module)


def test_a_limit_on_the_time_step_holds_for_the_prompt_as_in_pytorch():
    model = build_tiny("mamba2")
    for layer in model.backbone.layers:
        layer.mixer.time_step_limit = (0.5, 0.8)
    assert_same_tokens(model, nb.export(model))


def test_a_monolith_starts_from_an_empty_state():
    model, session = exported("mamba2", layout="monolith")
    assert not session.bundle.cache.states
    assert_same_tokens(model, session)
