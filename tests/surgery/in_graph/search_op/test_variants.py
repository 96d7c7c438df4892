"""Other forms of the file, and files made after other surgeries."""

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.surgery import generation_op
from tests.models import exported, op_types, prompts_for
from tests.surgery.in_graph.search_op.searches import favourites, loaded, operator_of, ours, pytorch, searching

MASKED = {"shared_buffer": True, "masked_attention": True}


def assert_generates_as_pytorch(model, session, **settings):
    prompts = prompts_for(model, 3)
    expected = pytorch(model, prompts, max_new_tokens=9, **settings).sequences
    assert ours(session, prompts, max_new_tokens=9).sequences.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("gpt2", {"shared_buffer": True}),
        ("llama", {"shared_buffer": True, "init_decoder": True}),
        ("gpt2", MASKED),
        ("llama", MASKED),
        ("opt", {"pad_vocab": True}),
    ],
)
def test_a_variant_gives_the_same_tokens(name, variant):
    settings = {"eos_token_id": favourites(name)[1], "no_repeat_ngram_size": 2}
    model, session = searching(name, **settings, **variant)
    assert_generates_as_pytorch(model, session, **settings)
    assert ("DecoderMaskedMultiHeadAttention" in op_types(session)) == ("masked_attention" in variant)
    last_input = operator_of(session).attributes["decoder"].value.inputs[-1]
    assert (last_input.name == "past_sequence_length") == ("shared_buffer" in variant)
    weights = session.bundle["model"].graph.initializers.values()
    assert any(264 in weight.shape for weight in weights) == ("pad_vocab" in variant)


@pytest.mark.parametrize(("name", "form"), [("gpt2", {}), ("t5", {}), ("t5", {"encoder_decoder_init": True})])
def test_masked_attention_with_beams_is_built_for_a_gpu_and_never_run_on_the_cpu(name, form):
    _, session = searching(name, num_beams=2, device="cuda", **MASKED, **form)
    decoder = operator_of(session).attributes["decoder"].value
    assert [value.name for value in decoder.inputs[-3:]] == ["past_sequence_length", "beam_width", "cache_indirection"]
    (kernel, *_) = (node for node in decoder if node.op_type == "DecoderMaskedMultiHeadAttention")
    assert decoder.inputs[-1] in kernel.inputs
    loaded(session)
    assert "Do not run it on a CPU" in str(session)
    with pytest.raises(nb.Error, match="cannot run on a CPU"):
        session.generate("Hello")


def test_logits_beyond_vocab_size_are_never_chosen():
    model, session = searching("gpt2", vocab_size=80)
    assert_generates_as_pytorch(model, session, suppress_tokens=list(range(80, 259)))


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "t5", "whisper"])
def test_it_follows_optimize_and_keeps_the_fused_nodes(name):
    model, session = exported(name)
    session.optimize()
    fused = {node.op_type for graph in session.bundle.values() for node in graph.graph if node.domain}
    for settings in ({"num_beams": 1}, {"num_beams": 3, "length_penalty": 0.0, "early_stopping": True}):
        session.apply(generation_op(**settings))
        assert_generates_as_pytorch(model, session, **settings)
    assert fused <= set(op_types(session))
    assert session.parity(max_new_tokens=3).finding == "rounding"


@pytest.mark.parametrize("earlier", ["split_prefill", "shared_buffer", "indirect_cache", "last_token_logits"])
def test_it_follows_other_forms_of_the_decoder(earlier):
    model, session = exported("llama")
    session.apply(getattr(S, earlier)())
    session.apply(generation_op())
    assert_generates_as_pytorch(model, session)


def test_it_refuses_a_static_cache():
    _, session = exported("gpt2")
    session.apply(S.static_cache())
    with pytest.raises(nb.Error, match="static_cache"):
        session.preview(generation_op())


@pytest.mark.parametrize("lossy", ["to_float16", "quantize_dynamic"])
def test_a_lossy_model_generates_in_the_file_what_it_does_outside(lossy):
    model, session = exported("t5")
    session.apply(getattr(S, lossy)())
    prompts, settings = prompts_for(model, 1), {"num_beams": 2, "max_new_tokens": 4}
    expected = session.generate(**prompts, **settings)
    session.apply(generation_op(**settings))
    found = session.generate(**prompts)
    assert found.sequences.tolist() == expected.sequences.tolist()
    np.testing.assert_allclose(found.sequences_scores, expected.sequences_scores, atol=0.02)
    assert operator_of(session).attributes["decoder"].value.outputs[0].dtype == ir.DataType.FLOAT
