import numpy as np
import pytest

from nbtools.surgery import generation_op
from tests.checkpoints import real_session
from tests.families.test_whisper import ENGLISH, GERMAN, at_16_khz, features, speak  # noqa: F401
from tests.surgery.in_graph.search_op.searches import call_settings, feeds_for, loaded

pytestmark = pytest.mark.hub

P, H = "The capital of France is", "translate English to German: The house is wonderful."
FULL_STOP = 13


def assert_exact_over_random_settings(session, inputs, searches, **fixed):
    """With no length penalty, and early stopping, no stated difference applies."""
    rng = np.random.default_rng(0)
    for beams in searches:
        call = call_settings(rng, beams) | ({"length_penalty": 0.0} if beams else {}) | fixed
        assert session.parity(inputs, **call).finding == "rounding", call


def test_distilgpt2(tmp_path):
    session = real_session("distilbert/distilgpt2")
    session.optimize()
    session.apply(generation_op(max_new_tokens=8))
    assert session.generate(["Hello", P]).sequences[:, 5:].tolist() == [
        [383, 717, 640, 314, 2497, 257, 649, 983],
        [262, 3139, 286, 262, 4141, 2066, 13, 383],
    ]
    assert session.generate(P, repetition_penalty=1.3).sequences[0, 5:].tolist() == [
        262,
        4387,
        1748,
        287,
        2031,
        11,
        351,
        257,
    ]

    session.apply(generation_op(eos_token_id=[50256, 286, FULL_STOP]))
    assert session.generate(P).sequences[0, 5:].tolist() == [262, 3139, 286]
    assert_exact_over_random_settings(session, ["Hello", P], [False])

    session.apply(generation_op(num_beams=4, max_new_tokens=8, init_decoder=True))
    found = session.generate(P)
    assert found.sequences[0, 5:].tolist() == [262, 3139, 286, 4881, 13, 632, 318, 262]
    assert found.sequences_scores[0] == pytest.approx(-1.3160, abs=1e-3)
    assert (session.save(tmp_path) / "model.onnx").stat().st_size < 328e6 * 1.03

    session.apply(generation_op(num_beams=2, early_stopping=True, eos_token_id=FULL_STOP))
    assert_exact_over_random_settings(session, ["Hello", P], [True, True])

    session.apply(generation_op(do_sample=True, top_k=5, max_new_tokens=1))
    drawn = session.generate([P] * 400, seed=1).sequences[:, -1]
    shares = [(drawn == token).mean() for token in (262, 1363, 783, 257, 852)]
    assert sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, [0.352, 0.246, 0.149, 0.147, 0.106], atol=0.07)


def test_t5_small():
    session = real_session("google-t5/t5-small")
    session.optimize()
    session.apply(generation_op(early_stopping=True, no_repeat_ngram_size=3, num_beams=2))
    longer = "summarize: The house is wonderful, and so is its garden, where it rained all week."
    assert session.generate([H, longer], num_beams=1).sequences[0, :7].tolist() == [0, 644, 4598, 229, 19250, 5, 1]
    assert_exact_over_random_settings(session, [H, longer], [True, True])


def test_whisper_tiny(speak):  # noqa: F811
    session = real_session("openai/whisper-tiny")
    session.optimize()
    session.apply(generation_op())
    inputs = features(session, [at_16_khz(speak(ENGLISH, "en-us")), at_16_khz(speak(GERMAN, "de"))])
    runtime = loaded(session)
    found = runtime.run(["sequences"], feeds_for(runtime, input_features=inputs.input_features, num_beams=1))[0]
    assert found[:, 0, 1].tolist() == [50259, 50261]
    assert session.parity(**inputs).ok
    session.apply(generation_op(language="de", early_stopping=True, num_beams=2))
    prompt = session.bundle["model"].graph.initializers["decoder_input_ids"].const_value.numpy()
    assert prompt.tolist() == [[50258, 50261, 50359, 50363]]
    assert_exact_over_random_settings(session, None, [True], num_return_sequences=1)
    assert_exact_over_random_settings(session, None, [False], num_beams=1, repetition_penalty=1.0, language="en")
