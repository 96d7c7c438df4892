import pytest

import nbtools as nb
from nbtools.models.common.tiny import build_tiny_seq2seq
from nbtools.runtime.runner import Runner
from tests.models import assert_close, batch, exported, logits_of, source_for


@pytest.mark.parametrize("model_type", ["marian", "m2m_100"])
def test_an_architecture_that_it_has_never_heard_of(model_type):
    session = nb.export(build_tiny_seq2seq(model_type, decoder_start_token_id=2))
    assert session.bundle.origin.family == "seq2seq"
    assert session.parity(num_beams=2).finding == "rounding"


def test_run_gives_the_encoders_states_and_honours_a_decoder_mask():
    model, session = exported("bart")
    ids, mask = batch(2, 5).values()
    mask[1, 1] = 0
    inputs = {"input_ids": ids, "decoder_input_ids": ids, "decoder_attention_mask": mask}
    result = session.run(**inputs)
    assert_close(result["logits"], logits_of(model, **inputs))
    assert_close(result["encoder_last_hidden_state"], model(**inputs).encoder_last_hidden_state.detach().numpy())


@pytest.mark.parametrize(
    "settings",
    [
        {"decoder_input_ids": batch(2, 3)["input_ids"]},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0},
        {"use_cache": False, "num_beams": 2},
        {"encoder_no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.5, "forced_bos_token_id": 9},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_keep_their_meaning(settings):
    model, session = exported("bart")
    arguments = {**source_for(model, 2), "max_new_tokens": 8, "no_repeat_ngram_size": 2, **settings}
    expected, result = model.generate(**arguments), session.generate(**arguments)
    assert result.sequences.tolist() == expected.tolist()
    assert result.text == session.processor.batch_decode(expected[:, -8:], skip_special_tokens=True)
    assert session.parity(**arguments).finding == "rounding"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": ""}, "empty"),
        ({"input_ids": [[259]]}, "outside the vocabulary"),
        ({"input_ids": [[3] * 257]}, "encoder's position table holds 256"),
        ({"inputs": "a", "max_new_tokens": 257}, "position table holds 256"),
        ({"inputs": "a", "decoder_input_ids": [[3], [4]]}, "2 rows for 1 inputs"),
        ({"inputs": "a", "decoder_attention_mask": [[1]]}, "goes with decoder_input_ids"),
        ({"inputs": "a", "language": "de"}, "Unknown generation setting 'language'"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, monkeypatch):
    _, session = exported("bart")
    monkeypatch.setattr(Runner, "__init__", lambda *_: pytest.fail("the graph was loaded"))
    with pytest.raises(nb.Error, match=message):
        session.generate(**arguments)


def test_run_has_barts_default_decoder_input_and_takes_keywords_at_their_defaults():
    model, session = exported("bart")
    inputs = {**source_for(model, 2), "return_dict": True, "output_attentions": False}
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    with pytest.raises(nb.Error, match="needs decoder_input_ids"):
        exported("t5")[1].run(**inputs)


def test_run_has_mbarts_default_decoder_input():
    model = nb.tiny("mbart", encoder_layers=1, decoder_layers=1)
    inputs = source_for(model, 3)
    assert_close(nb.export(model).run(**inputs)["logits"], logits_of(model, **inputs))
