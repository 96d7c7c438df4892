"""The single files of real checkpoints, against PyTorch and against tokens that were measured there."""

import numpy as np
import pytest

import nbtools as nb
from nbtools.surgery import generation_loop
from tests.checkpoints import real, real_session
from tests.families.test_whisper import ENGLISH, GERMAN, at_16_khz, features, speak  # noqa: F401
from tests.models import size_of
from tests.surgery.in_graph.loop.files import FORMS, File, assert_same_search, in_one_window, plainly, random_settings

pytestmark = pytest.mark.hub

P = "The capital of France is"
G_OF_P = [262, 3139, 286, 262, 4141, 2066, 13, 383]
H = "translate English to German: The house is wonderful."


def assert_equal_over_random_settings(model, session, inputs, common, rounds):
    random = np.random.default_rng(0)
    for form in ("greedy", "beams"):
        session.apply(generation_loop(**FORMS[form]))
        for _ in range(rounds):
            settings = random_settings(random, common, form == "beams")
            found = session.generate(**inputs, **settings, **in_one_window(model))
            assert_same_search(vars(found), plainly(model, inputs, **settings), str(settings))


class TestDistilgpt2:
    @pytest.fixture(scope="class")
    def distilgpt2(self):
        return real("distilbert/distilgpt2")

    def test_greedy_with_padding_and_settings(self, distilgpt2, tmp_path):
        model, session = distilgpt2
        session.apply(generation_loop(max_new_tokens=8, repetition_penalty=1.3))
        assert size_of(session.save(tmp_path)) == pytest.approx(4 * model.num_parameters(), rel=0.03)
        loaded = nb.load(tmp_path)

        def new(prompts, repetition_penalty=1.0, **settings):
            return loaded.generate(prompts, repetition_penalty=repetition_penalty, **settings).sequences[:, 5:].tolist()

        assert loaded.generate(P).sequences[0, 5:].tolist() == [262, 4387, 1748, 287, 2031, 11, 351, 257]
        assert new(["Hello", P]) == [[383, 717, 640, 314, 2497, 257, 649, 983], G_OF_P]
        assert new(P, eos_token_id=[50256, 286]) == [[262, 3139, 286]]
        assert new(P, no_repeat_ngram_size=2) == [[262, 3139, 329, 262, 4141, 9303, 13, 383]]

    def test_beams(self, distilgpt2):
        _, session = distilgpt2
        session.apply(generation_loop(num_beams=4))
        found = session.generate(P, max_new_tokens=8)
        assert found.sequences[0, 5:].tolist() == [262, 3139, 286, 4881, 13, 632, 318, 262]
        assert found.sequences_scores == pytest.approx([-1.3160], abs=1e-4)

    def test_sampling(self, distilgpt2):
        _, session = distilgpt2
        session.apply(generation_loop(do_sample=True, top_k=5, num_return_sequences=250, max_new_tokens=1))
        firsts = np.concatenate([session.generate(P, seed=seed).sequences[:, -1] for seed in range(8)])
        shares = {262: 0.352, 1363: 0.246, 783: 0.149, 257: 0.147, 852: 0.106}
        assert {token: np.mean(firsts == token) for token in firsts.tolist()} == pytest.approx(shares, abs=0.03)

    def test_random_settings(self, distilgpt2):
        model, session = distilgpt2
        ids = session.processor(P, return_tensors="pt").input_ids.repeat(2, 1)
        mask = ids.new_tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
        inputs = {"input_ids": ids, "attention_mask": mask}
        assert_equal_over_random_settings(model, session, inputs, [13, 262, 286, 11, 257], rounds=3)


def test_t5_small(tmp_path):
    model, session = real("google-t5/t5-small")
    session.optimize()
    session.apply(generation_loop())
    assert size_of(session.save(tmp_path)) == pytest.approx(4 * model.num_parameters(), rel=0.03)
    file = File(tmp_path / "model.onnx")
    for padding in ({}, {"padding": "max_length", "max_length": 64}):
        found = file(**session.processor(H, return_tensors="np", **padding), max_new_tokens=12)
        assert found["sequences"].tolist() == [[0, 644, 4598, 229, 19250, 5, 1]]
    inputs = session.processor([H, "translate English to French: Good morning."], padding=True, return_tensors="pt")
    assert_equal_over_random_settings(model, session, dict(inputs), [1, 5, 229, 644, 4598], rounds=3)


def test_flan_t5_small_does_not_repeat_one_word():
    session = real_session("google/flan-t5-small")
    session.apply(generation_loop())
    assert session.generate(H, max_new_tokens=12).sequences.tolist() == [[0, 644, 4598, 229, 9685, 5, 1]]


def test_whisper_tiny(speak):  # noqa: F811
    model, session = real("openai/whisper-tiny")
    inputs = features(session, [at_16_khz(speak(ENGLISH, "en-us")), at_16_khz(speak(GERMAN, "de"))])
    session.apply(generation_loop())
    found = File(session)(input_features=inputs.input_features, max_new_tokens=24)
    assert found["prefixed_sequences"][1, :4].tolist() == [50258, 50261, 50359, 50363]
    np.testing.assert_array_equal(found["sequences"], model.generate(**inputs, max_new_tokens=24))
    assert not set(found["sequences"].ravel()) & set(model.generation_config.suppress_tokens)
    chosen = {"input_features": inputs.input_features[:1], "language": "en", "task": "transcribe"}
    assert_equal_over_random_settings(model, session, chosen, [13, 307, 588, 264, 965], rounds=2)
