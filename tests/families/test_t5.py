import numpy as np
import pytest

import nbtools as nb
from tests.checkpoints import real_export, real_session
from tests.models import assert_close, batch, exported, logits_of, size_of, source_for

H = "translate English to German: The house is wonderful."


def names(values):
    return [value.name for value in values]


def test_the_encoder_yields_the_cross_cache_and_the_decoder_does_not_return_it():
    bundle = exported("t5")[1].bundle
    encoder, decoder = bundle["encoder"].graph, bundle["decoder"].graph
    assert names(encoder.outputs)[:3] == ["last_hidden_state", "present.0.encoder.key", "present.0.encoder.value"]
    assert "past_key_values.2.encoder.value" in names(decoder.inputs)
    assert not [
        name
        for name in (*names(decoder.outputs), *decoder.initializers)
        if "encoder" in name or "EncDecAttention.k" in name
    ]


def test_the_embedding_stays_one_array_through_saving_and_loading(tmp_path):
    _, session = exported("t5")
    loaded = nb.load(session.save(tmp_path / "first"))
    arrays = [graph.graph.initializers["shared.weight"].const_value.numpy() for graph in loaded.bundle.values()]
    assert np.shares_memory(*arrays)
    assert size_of(loaded.save(tmp_path / "second")) == size_of(tmp_path / "first")


def test_a_gated_t5_whose_decoder_is_deeper_than_its_encoder():
    model = nb.tiny("t5", num_layers=1, num_decoder_layers=4, feed_forward_proj="gated-gelu")
    session, inputs = nb.export(model), {**source_for(model, 2), "decoder_input_ids": batch(2, 5)["input_ids"]}
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs, use_cache=False))
    arguments = {**source_for(model, 2), "max_new_tokens": 6, "no_repeat_ngram_size": 1}
    assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments, use_cache=False).tolist()


@pytest.mark.hub
def test_t5_small_with_and_without_padding_at_the_size_of_its_checkpoint(tmp_path):
    export = real_export("google-t5/t5-small")
    session = export.finish()
    padded = session.processor(H, padding="max_length", max_length=64, return_tensors="np")
    for inputs in (H, padded):
        assert session.generate(inputs, max_new_tokens=12).sequences.tolist() == [[0, 644, 4598, 229, 19250, 5, 1]]
    session.optimize()
    assert size_of(session.save(tmp_path)) == pytest.approx(4 * export.model.num_parameters(), rel=0.03)
    assert nb.load(tmp_path).generate(H, num_beams=4, max_new_tokens=12).text == ["Das Haus ist wunderbar."]


@pytest.mark.hub
def test_flan_t5_small_does_not_repeat_one_word():
    session = real_session("google/flan-t5-small")
    assert session.generate(H, max_new_tokens=12).sequences.tolist() == [[0, 644, 4598, 229, 9685, 5, 1]]
    assert session.parity().finding == "rounding"
