import numpy as np
import pytest
import torch

from tests.models import batch, exported
from tests.surgery.in_graph.search_op.searches import (
    call_settings,
    favourites,
    fixed_settings,
    operator_of,
    ours,
    pytorch,
    searching,
    some_prompts,
)


def ends_early(found, settings):
    return bool(np.isin(found.sequences[:, -len(found.scores) :], settings["eos_token_id"]).any())


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt", "mistral", "falcon", "t5", "mt5", "whisper"])
def test_greedy_tokens_are_those_of_transformers(name):
    rng, early = np.random.default_rng(1), 0
    for _ in range(3):
        fixed = fixed_settings(rng, name)
        is_decoder = not exported(name)[0].config.is_encoder_decoder
        if is_decoder and rng.random() < 0.6:
            fixed["eos_token_id"] = rng.permutation(favourites(name))[:3].tolist()
        model, session = searching(name, **fixed)
        assert operator_of(session).op_type == ("GreedySearch" if is_decoder else "BeamSearch")
        for _ in range(4):
            call, rows = call_settings(rng, beams=False), rng.integers(1, 4)
            if not is_decoder or (rows > 1 and fixed["no_repeat_ngram_size"]):
                call["repetition_penalty"] = 1.0  # The step states both as differences.
            inputs = some_prompts(rng, model, rows, favourites(name))
            expected = pytorch(model, inputs, **fixed, **call)
            assert ours(session, inputs, **call).sequences.tolist() == expected.sequences.tolist(), (fixed, call)
            early += ends_early(expected, fixed | call)
    assert early >= 2


@pytest.mark.parametrize("beams", [1, 3])
def test_the_repetition_penalty_spares_the_padding(beams):
    prompts, favourite = batch(3, 6, padded=True), favourites("gpt2")[0]
    prompts["input_ids"][prompts["attention_mask"] == 0] = favourite
    settings = {"num_beams": beams, "repetition_penalty": 5.0, "max_new_tokens": 10}
    model, session = searching("gpt2", **settings)
    expected = pytorch(model, prompts, **settings).sequences
    assert favourite in expected[1:, 6:]
    assert ours(session, prompts).sequences.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
def test_beams_are_exact_where_no_stated_difference_applies(name):
    rng, early = np.random.default_rng(2), 0
    for early_stopping in (True, False, True):
        fixed = fixed_settings(rng, name) | {"early_stopping": early_stopping, "num_beams": 2}
        model, session = searching(name, **fixed)
        for _ in range(4):
            settings = fixed | call_settings(rng, beams=True) | {"length_penalty": 0.0}
            if early_stopping and fixed["no_repeat_ngram_size"] and not model.config.is_encoder_decoder:
                settings["repetition_penalty"] = 1.0
            if name == "whisper":
                settings["num_return_sequences"] = 1
            inputs = some_prompts(rng, model, 3 if early_stopping else 1, favourites(name))
            found, expected = ours(session, inputs, **settings), pytorch(model, inputs, **settings)
            assert found.sequences.tolist() == expected.sequences.tolist(), settings
            np.testing.assert_allclose(found.sequences_scores, expected.sequences_scores, atol=1e-4)
            early += ends_early(expected, settings)
    assert early >= 2


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_reranked_beams_mostly_agree_under_a_length_penalty_and_always_score_as_transformers(name):
    rng, agreements = np.random.default_rng(3), []
    for _ in range(3):
        fixed = {"eos_token_id": int(rng.choice(favourites(name))), "early_stopping": True, "num_beams": 4}
        model, session = searching(name, **fixed)
        for _ in range(4):
            settings = fixed | {"max_new_tokens": 10, "length_penalty": float(rng.choice([0.6, 1, 2]))}
            inputs = some_prompts(rng, model, 3)
            found, expected = ours(session, inputs, **settings), pytorch(model, inputs, **settings)
            agreements += np.isclose(found.sequences_scores, expected.sequences_scores, atol=1e-4).tolist()
            last = {key: array[-1:] for key, array in inputs.items()}
            wanted = score_of(model, last, found.sequences[-1], settings)
            assert found.sequences_scores[-1] == pytest.approx(wanted, abs=1e-4)
    assert np.mean(agreements) >= 0.9


def score_of(model, inputs, sequence, settings):
    """transformers' score for these very tokens."""
    width = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    new = sequence[width:].tolist()
    new = new[: new.index(settings["eos_token_id"]) + 1] if settings["eos_token_id"] in new else new
    forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [new[len(so_far) - width]], "output_logits": True}
    steps = pytorch(model, inputs, max_new_tokens=len(new), eos_token_id=settings["eos_token_id"], **forced).logits
    total = sum(logits.log_softmax(-1)[0, token].item() for logits, token in zip(steps, new, strict=True))
    return total / len(new) ** settings["length_penalty"]


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        ({"top_k": 5, "temperature": 0.7}, {}),
        ({"top_k": 0, "top_p": 0.2}, {}),
        ({"top_k": 0, "top_p": 0.2}, {"custom": True}),
        ({"top_k": 0, "temperature": 0.3, "repetition_penalty": 1.5}, {"shared_buffer": True}),
        ({"top_k": 8, "top_p": 0.7, "min_new_tokens": 1, "eos_token_id": 128, "suppress_tokens": [174]}, {}),
        ({"top_p": 0.0}, {}),
    ],
)
def test_samples_have_the_distribution_of_transformers(settings, variant):
    model, session = searching("gpt2", do_sample=True, max_new_tokens=1, **settings, **variant)
    prompts, count = batch(2, 6, padded=True), 1000
    expected = pytorch(model, prompts, do_sample=True, max_new_tokens=1, **settings).scores[0].softmax(-1).numpy()
    drawn = session.generate(**{name: torch.tile(each, (count, 1)) for name, each in prompts.items()}, seed=3)
    for tokens, chances in zip(drawn.sequences[:, -1].reshape(count, 2).T, expected, strict=True):
        assert chances[tokens].min() > 0
        deviations = np.bincount(tokens, minlength=len(chances)) - count * chances
        assert (np.abs(deviations) <= 4 * np.sqrt(count * chances * (1 - chances)) + 2).all()


def test_a_seed_repeats_a_text_and_parity_takes_the_greedy_limit():
    _, session = searching("llama", do_sample=True, max_new_tokens=8)
    texts = [session.generate("Hello", seed=seed).sequences.tolist() for seed in (0, 0, 1, 2**40, None, None)]
    assert texts[0] == texts[1]
    assert len({str(text) for text in texts}) == 5
    assert session.parity().finding == "rounding"
