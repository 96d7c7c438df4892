"""nbtools' own searches against transformers' loop over the same graphs, where even the scores have to be equal."""

import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

from nbtools.generation.search import beam_search, mixin
from tests.models import exported, prompts_for


@cache
def optimized(name):
    model, session = exported(name)
    session.optimize()
    return model, session


def awkward_settings(choose):
    optional = {
        "min_new_tokens": choose.randint(1, 5),
        "min_length": choose.randint(3, 9),
        "eos_token_id": choose.sample(range(250), choose.choice([1, 2, 12])),
        "pad_token_id": choose.choice([0, 9]),
        "suppress_tokens": choose.sample(range(250), 100),
        "begin_suppress_tokens": choose.sample(range(250), 200),
        "no_repeat_ngram_size": 2,
        "forced_bos_token_id": 5,
        "renormalize_logits": True,
        # Equal scores, and fewer texts than there are beams.
        "logits_processor": transformers.LogitsProcessorList([lambda ids, scores: scores.round()]),
        "prefix_allowed_tokens_fn": lambda row, ids: [4, 5][: 1 + (len(ids) % 5 == 0)],
    }
    width = choose.randint(2, 5)
    search = {
        "num_beams": width,
        "num_return_sequences": choose.randint(1, width),
        "length_penalty": choose.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
        "early_stopping": choose.choice([True, False, "never"]),
    }
    chosen = dict(choose.sample(sorted(optional.items()), 3))
    return {"max_new_tokens": choose.randint(1, 14), **choose.choice([{}, search, search, search]), **chosen}


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_awkward_settings_give_what_the_full_loop_gives(name, monkeypatch):
    # So that a tiny vocabulary has blocks to choose among.
    monkeypatch.setattr(beam_search, "_BLOCK", 8)
    model, session = optimized(name)
    for seed in range(60):
        arguments = {**prompts_for(model, 1 + seed % 3), **awkward_settings(random.Random(seed))}
        own, full = session.generate(**arguments), session.generate(**arguments, output_scores=True)
        assert own.sequences.tolist() == full.sequences.tolist(), seed
        if "num_beams" in arguments:
            assert own.sequences_scores.tolist() == full.sequences_scores.tolist(), seed
            assert own.beam_indices.tolist() == full.beam_indices.tolist(), seed


@pytest.mark.parametrize(
    ("settings", "is_own"),
    [
        ({}, True),
        ({"num_beams": 3, "repetition_penalty": 1.2}, True),
        ({"do_sample": True, "top_p": 0.9}, True),
        ({"output_scores": True}, False),
        ({"num_beams": 3, "do_sample": True}, False),
        ({"max_time": 60.0}, True),
        ({"stop_strings": "ab"}, True),
        ({"streamer": transformers.TextIteratorStreamer(SimpleNamespace(decode=lambda ids: ""))}, True),
        ({"num_beams": 3, "max_time": 60.0}, False),
        ({"use_cache": False}, False),
    ],
)
def test_which_calls_take_the_own_search(settings, is_own, monkeypatch):
    starts, start = [], mixin.SearchMixin.run_prefill
    monkeypatch.setattr(mixin.SearchMixin, "run_prefill", lambda *given: starts.append(1) or start(*given))
    optimized("llama")[1].generate(input_ids=[[5, 6]], max_new_tokens=3, **settings)
    assert bool(starts) == is_own


def test_a_processor_keeps_the_tensor_that_it_returns():
    kept = torch.arange(259.0).repeat(2, 1)
    processors = transformers.LogitsProcessorList([lambda ids, scores: kept])
    optimized("llama")[1].generate(input_ids=[[5]], max_new_tokens=3, num_beams=2, logits_processor=processors)
    assert torch.equal(kept, torch.arange(259.0).repeat(2, 1))


def test_what_a_processor_was_given_is_not_written_over():
    def seen(**settings):
        kept = []
        processors = transformers.LogitsProcessorList([lambda ids, scores: kept.append(scores) or scores])
        optimized("llama")[1].generate(input_ids=[[5]], max_new_tokens=3, logits_processor=processors, **settings)
        return torch.stack(kept)

    assert torch.equal(seen(num_beams=2), seen(num_beams=2, output_scores=True))


def test_an_end_token_among_the_criteria_is_followed_by_padding():
    model, session = optimized("llama")
    arguments = {**prompts_for(model, 2), "max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 0}
    end = int(model.generate(**arguments)[0, -4])
    arguments["stopping_criteria"] = transformers.StoppingCriteriaList([transformers.EosTokenCriteria(end)])
    assert session.generate(**arguments).sequences[0, -4:].tolist() == [end, 0, 0, 0]


def test_pytorch_gets_its_threads_back():
    before, during = torch.get_num_threads(), []
    processors = transformers.LogitsProcessorList(
        [lambda ids, scores: during.append(torch.get_num_threads()) or scores]
    )
    torch.set_num_threads(3)
    try:
        optimized("llama")[1].generate(input_ids=[[5]], max_new_tokens=1, logits_processor=processors)
        assert (during, torch.get_num_threads()) == ([1], 3)
    finally:
        torch.set_num_threads(before)
