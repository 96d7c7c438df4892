"""No graph draws PyTorch's numbers, so sampling is held to its distribution."""

from collections import Counter

import numpy as np
import pytest
import torch

from tests.models import batch, prompts_for
from tests.surgery.in_graph.loop.files import File, common_tokens, looped, plainly, random_settings

PROMPT = batch(1, 5)


def many(inputs, rows):
    return {name: tensor.repeat_interleave(rows, dim=0) for name, tensor in inputs.items()}


def assert_drawn_from(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("name", ["gpt2", "t5", "whisper"])
def test_each_step_draws_from_the_scores_that_transformers_has_there(name):
    model, session = looped(name, "sampling")
    file, random = File(session), np.random.default_rng(0)
    for seed in range(15):
        settings = random_settings(random, common_tokens(name), has_beams=False)
        settings.update(temperature=random.uniform(0.3, 2), top_k=int(random.choice([0, 1, 7, 999])))
        settings.update(top_p=float(random.choice([0, 0.4, 0.9, 1])), num_return_sequences=int(random.integers(1, 3)))
        inputs = prompts_for(model, 2)
        found = file(**inputs, **settings, seed=seed, output_scores=True)
        sequences, steps = found.get("prefixed_sequences", found["sequences"]), len(found["scores"])
        drawn = iter(torch.tensor(sequences[:, -steps:].T[..., None]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "multinomial", lambda *_, drawn=drawn, **__: next(drawn))
            expected = plainly(model, inputs, do_sample=True, **settings)
        np.testing.assert_array_equal(sequences, expected.sequences)
        np.testing.assert_allclose(found["scores"], np.stack(expected.scores), atol=2e-4, err_msg=str(settings))


@pytest.mark.parametrize("settings", [{"top_k": 0}, {"top_k": 5, "temperature": 0.7}, {"top_p": 0.3}], ids=str)
def test_tokens_come_as_often_as_their_probability(settings):
    model, session = looped("gpt2", "sampling")
    scores = plainly(model, PROMPT, max_new_tokens=1, do_sample=True, **settings).scores[0][0]
    tokens = File(session)(**many(PROMPT, 4000), max_new_tokens=1, seed=1, **settings)["sequences"][:, -1]
    assert_drawn_from(tokens, scores.softmax(0).numpy())


def test_draws_are_independent_across_steps_rows_and_neighbouring_seeds():
    file = File(looped("gpt2", "sampling")[1])
    coins = {"temperature": 1e6, "top_k": 0, "suppress_tokens": [each for each in range(259) if each not in (8, 9)]}
    flips = np.stack(
        [file(**many(PROMPT, 64), max_new_tokens=16, seed=seed, **coins)["sequences"] for seed in range(8)]
    )
    flips = flips[..., -16:] - 8
    for axis in range(3):
        assert_drawn_from((flips * 2 + np.roll(flips, 1, axis)).ravel(), np.full(4, 0.25))


@pytest.mark.parametrize("form", ["sampling", "sampled beams"])
def test_a_seed_repeats_its_text_and_no_seed_gives_new_text(form):
    _, session = looped("gpt2", form)
    file = File(session)
    for draw in (
        lambda **seed: file(**PROMPT, **seed)["sequences"],
        lambda **seed: session.generate(**PROMPT, **seed).sequences,
    ):
        seeds = [{"seed": 0}, {"seed": 0}, {"seed": 1}, {"seed": 2**32}, {}, {}]
        first, again, *others = (draw(max_new_tokens=24, temperature=3.0, **seed).tobytes() for seed in seeds)
        assert first == again
        assert len({first, *others}) == 5


def test_torch_s_seed_holds_where_the_call_has_none():
    _, session = looped("gpt2", "sampling")
    with torch.random.fork_rng():
        texts = [(torch.manual_seed(3), session.generate("Hello", max_new_tokens=12).text)[1] for _ in range(2)]
    assert texts[0] == texts[1]


def test_sampled_beams_end_on_the_same_texts_as_often():
    model, session = looped("gpt2", "sampled beams")
    inputs, settings = many(PROMPT, 1500), {"max_new_tokens": 2, "top_k": 8, "temperature": 2.0}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = model.generate(**inputs, **settings, do_sample=True, num_beams=2).tolist()
    ours = File(session)(**inputs, **settings, seed=0)["sequences"].tolist()
    ours, theirs = Counter(map(tuple, ours)), Counter(map(tuple, theirs))
    assert len(theirs) > 10
    assert all(abs(ours[text] - theirs[text]) <= 4 * (ours[text] + theirs[text]) ** 0.5 for text in ours | theirs)
