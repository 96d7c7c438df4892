"""The loop after each kind of surgery, and they after it."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.surgery.attention.multi_head_attention import multi_head_attention
from nbtools.surgery.kv_cache.indirect_cache import indirect_cache
from nbtools.surgery.kv_cache.shared_buffer import shared_buffer
from nbtools.surgery.kv_cache.static_cache import static_cache
from tests.models import exported, op_types, prompts_for
from tests.surgery.in_graph.loop.files import assert_same_search, in_one_window, looped, plainly

SEARCH = {"num_beams": 3, "max_new_tokens": 6}


def vendor_operators(session):
    return sorted(node.op_type for model in session.bundle.values() for node in model.graph.all_nodes() if node.domain)


def assert_searches_as_transformers(model, session):
    inputs = prompts_for(model, 3)
    assert_same_search(
        vars(session.generate(**inputs, **SEARCH, **in_one_window(model))), plainly(model, inputs, **SEARCH)
    )


@pytest.mark.parametrize("name", ["gpt2", "mistral", "falcon", "t5", "trocr"])
def test_keeps_what_optimize_fused_and_adds_no_vendor_operator(name):
    model, session = exported(name)
    session.optimize()
    fused = vendor_operators(session)
    session.apply(S.generation_loop(**SEARCH))
    assert vendor_operators(session) == fused != []
    assert_searches_as_transformers(model, session)


def test_optimize_reaches_into_the_loop():
    model, session = looped("llama", "beams")
    assert session.optimize()
    assert op_types(session).count("GroupQueryAttention") == 3
    assert_searches_as_transformers(model, session)
    with pytest.raises(nb.Error, match=r"shared_buffer cannot be applied inside.*keeps the cache itself"):
        session.preview(shared_buffer())


@pytest.mark.parametrize(
    ("name", "surgery", "kept"),
    [
        ("whisper", multi_head_attention(), "MultiHeadAttention"),
        ("gpt2", indirect_cache(operator="DecoderMaskedMultiHeadAttention"), "MultiHeadAttention"),
        ("llama", shared_buffer(max_length=32), "GroupQueryAttention"),
        ("t5", S.pad_vocab(), "Attention"),
        ("gpt2", S.last_token_logits(), "Attention"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_follows_an_exact_surgery(name, surgery, kept):
    model, session = exported(name)
    session.apply(surgery)
    session.apply(S.generation_loop(**SEARCH))
    assert kept in op_types(session)
    assert_searches_as_transformers(model, session)


@pytest.mark.parametrize("definition", [S.quantize_dynamic, S.quantize_weights, S.to_float16], ids=lambda d: d.name)
def test_a_lossy_surgery_gives_the_host_s_tokens_before_or_after_the_loop(definition, tmp_path):
    model, before = exported("gpt2")
    inputs = {**prompts_for(model, 1), "max_new_tokens": 6}
    before.apply(definition())
    expected = before.generate(**inputs).sequences
    before.apply(S.generation_loop())
    _, after = looped("gpt2")
    after.apply(definition())
    assert not nb.diff(before, after)
    loaded = nb.load(after.save(tmp_path))
    np.testing.assert_array_equal(loaded.generate(**inputs).sequences, expected)
    assert loaded.parity(reference=model, max_new_tokens=2, max_kl=10).finding == "within budget"


def test_a_static_cache_is_refused_in_either_order():
    _, session = exported("gpt2")
    session.apply(static_cache(slots=2, max_length=16))
    with pytest.raises(nb.Error, match="cannot follow static_cache"):
        session.apply(S.generation_loop())
    with pytest.raises(nb.Error, match="static_cache cannot be applied inside the single file"):
        looped("gpt2")[1].apply(static_cache(slots=2, max_length=16))


def test_an_output_that_the_file_leaves_inside_is_named():
    model, session = looped("t5")
    assert "does not output cross_attentions.*" in str(session.apply(S.output_cross_attention()))
    assert "cross_attentions" in session.run(**prompts_for(model, 1), decoder_input_ids=[[0]])


def test_locate_names_a_module_inside_the_loop_also_after_loading(tmp_path):
    @S.define
    def scale_a_weight(draft):
        name = "transformer.h.1.mlp.c_fc.weight"
        draft.set_weight(name, 1.05 * draft.weight(name))

    model, session = looped("gpt2")
    session.apply(scale_a_weight())
    parity = nb.load(session.save(tmp_path)).parity(reference=model, max_new_tokens=2)
    assert parity.finding == "broken"
    assert parity.locate().module == "transformer.h.1.mlp.c_fc"


def test_a_shared_buffer_behind_float16_casts_grows_again():
    model, session = exported("gpt2")
    session.optimize()
    session.apply(S.to_float16())
    inputs = prompts_for(model, 3)
    expected = session.generate(**inputs, max_new_tokens=4).sequences
    session.apply(S.generation_loop())
    assert session.generate(**inputs, max_new_tokens=4).sequences.tolist() == expected.tolist()
