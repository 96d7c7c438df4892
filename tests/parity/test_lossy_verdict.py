"""A lossy verdict rests on enough positions, and its plot draws the budget."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

from nbtools import surgery as S
from nbtools.data.passages import MIN_POSITIONS, PASSAGES
from nbtools.parity.measurements import GenerationComparison, PassageScores
from nbtools.parity.verdict import judge_traces
from nbtools.render.plots.canvas import RED
from tests.models import altered, exported, logits_of
from tests.parity.test_parity import scaled, texts_of

NORM = "transformer.ln_f.weight"


def count_positions(parity):
    return int(re.search(r"([\d,]+) positions", parity.verdict)[1].replace(",", ""))


def count_red_bars(figure):
    return sum(to_hex(bar.get_facecolor()) == RED for axes in figure.axes for bar in axes.patches)


def test_the_passages_are_long_enough_for_any_tokenizer():
    assert len(" ".join(PASSAGES).split()) > MIN_POSITIONS


@pytest.mark.parametrize("name", ["gpt2", "t5", "whisper", "sentence-transformers"])
def test_a_default_lossy_verdict_rests_on_a_thousand_positions(name):
    parity = exported(name)[1].parity(max_kl=1e-6)
    assert parity.finding == "within budget"
    assert MIN_POSITIONS <= count_positions(parity) < 2 * MIN_POSITIONS


def test_last_token_logits_give_as_many_positions():
    _, session = exported("gpt2")
    session.apply(S.last_token_logits())
    parity = session.parity(max_kl=1e-6, max_new_tokens=2)
    assert parity.ok
    assert count_positions(parity) >= MIN_POSITIONS


def test_the_passages_kl_is_that_of_two_pytorch_models():
    model, session = exported("gpt2")
    session.apply(scaled(NORM, 1.5, "lossy"))
    measured = session.parity(max_new_tokens=2).passages[0].kl
    ids = session.processor(PASSAGES[0], return_tensors="pt").input_ids[:, : len(measured)]
    sides = model, altered(model, NORM, lambda weight: weight * 1.5)
    log_p, log_q = (torch.tensor(logits_of(side, input_ids=ids)[0]).double().log_softmax(-1) for side in sides)
    np.testing.assert_allclose(measured, (log_p.exp() * (log_p - log_q)).sum(-1), rtol=1e-2)


def test_exact_parity_and_the_users_inputs_take_no_passages():
    _, session = exported("gpt2")
    assert session.parity().passages == session.parity("One", max_kl=0.05, max_new_tokens=2).passages == ()


def test_a_good_prefill_does_not_hide_damaged_decode_steps():
    parity = exported("gpt2")[1].parity("One", max_new_tokens=2)
    passage = PassageScores(np.r_[np.zeros(900), np.full(100, 0.3)], np.ones(1000, bool), prompt_length=900)
    measured = GenerationComparison(parity.traces, parity.test_case, parity.engine, (), passages=(passage,))
    assert "Through the cache alone the KL is 0.29" in judge_traces(measured, 0.05).verdict
    assert judge_traces(replace(measured, passages=(replace(passage, prompt_length=0),)), 0.05).ok


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_the_plot_draws_the_budget_and_is_red_only_beyond_it(name):
    _, session = exported(name)
    session.apply(scaled(NORM, 1.1, "lossy") if name == "gpt2" else S.quantize_weights(bits=8, exclude=[]))
    good, bad = session.parity(max_kl=0.04).plot(), session.parity(max_kl=1e-13).plot()
    assert "budget 0.04" in texts_of(good)
    assert count_red_bars(good) == 0 < count_red_bars(bad)
