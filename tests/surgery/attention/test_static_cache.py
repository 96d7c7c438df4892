import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.models import batch, source_for
from tests.surgery.attention.cases import nodes_of, opened


@pytest.mark.parametrize("name", ["gpt2", "alibi", "llama@18", "t5", "bart", "whisper"])
def test_every_shape_is_a_number_and_every_operator_standard(name):
    _, session = opened(name, S.static_cache(slots=3, max_length=20))
    for graph in (model.graph for part, model in session.bundle.items() if part != "prefill"):
        values = [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]
        assert [value.name for value in values if value.shape is None or not value.shape.is_static()] == []
        assert {node.domain for node in graph} == {""}
    shapes = {value.name: value.shape for value in session.bundle["decoder"].graph.inputs}
    assert (shapes["input_ids"], shapes["cache_position"]) == ([3, 1], [3])
    assert {node.outputs[0].shape[2] for node in nodes_of(session, "TensorScatter")} == {20}


def test_the_encoder_reads_one_input_and_writes_into_a_slot():
    _, session = opened("t5", S.static_cache(slots=3, max_length=20, max_input_length=11))
    graph = session.bundle["encoder"].graph
    shapes = {value.name: value.shape for value in (*graph.inputs, *graph.outputs)}
    assert (shapes["input_ids"], shapes["slot"]) == ([1, 11], [1])
    assert shapes["past_key_values.2.encoder.key"] == shapes["present.2.encoder.key"] == [3, 4, 11, 8]


def test_an_input_that_is_too_long_for_the_encoder_is_refused():
    model, session = opened("t5", S.static_cache(max_input_length=6))
    assert session.run(**source_for(model, 1, 5), decoder_input_ids=[[0]])["encoder_last_hidden_state"].shape[1] == 5
    with pytest.raises(nb.Error, match=r"7 tokens.*max_input_length=6"):
        session.generate(**source_for(model, 1, 7))


def test_more_rows_than_slots_are_refused_in_generate_only():
    _, session = opened("gpt2", S.static_cache(slots=1, max_length=12))
    with pytest.raises(nb.Error, match=r"needs 6 slots.*slots=1"):
        session.generate(**batch(2, 3), num_beams=3, max_new_tokens=2)
    assert session.parity(num_beams=2).finding == "rounding"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt2", {"slots": 0}, "slots=0"),
        ("gpt2", {"slots": True}, "slots=True"),
        ("gpt2", {"slots": 10**6}, "limit of 1024"),
        ("gpt2", {"max_length": 257}, "256 positions"),
        ("gpt2", {"max_input_length": 8}, "no encoder"),
        ("whisper", {"max_input_length": 8}, "no encoder whose input varies"),
        ("bart", {"max_input_length": 300}, "256 that the encoder reads"),
    ],
)
def test_sizes_that_make_no_sense_are_refused(name, settings, message):
    with pytest.raises(nb.Error, match=message):
        opened(name, S.static_cache(**settings))


@pytest.mark.parametrize("name", ["llama", "wide", "capped", "t5"])
def test_group_query_attention_stays_and_serves_rows_of_different_ages(name):
    model, session = opened(name, S.shared_buffer(), S.static_cache(slots=2, max_length=24))
    assert nodes_of(session, "GroupQueryAttention") and not nodes_of(session, "TensorScatter")
    prompts, limits = [batch(1, length)["input_ids"] for length in (9, 2, 5, 1)], [12, 3, 14, 7]
    results = session.generate_many([each[0] for each in prompts], max_new_tokens=limits, no_repeat_ngram_size=1)
    for ids, limit, result in zip(prompts, limits, results, strict=True):
        assert result.sequences.tolist() == model.generate(ids, max_new_tokens=limit, no_repeat_ngram_size=1).tolist()
