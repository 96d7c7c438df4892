import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.runtime.runner import Runner
from tests.models import source_for
from tests.surgery.attention.cases import opened

PROMPTS = ["The lighthouse", "a", "$x$ and $y", "Water boils at", "So", "Once upon", "ok"]
LIMITS = [12, 3, 1, 7, 15, 2, 5]


def alone(model, session, prompt, limit, **settings):
    inputs = session.processor(prompt, return_tensors="pt", return_token_type_ids=False)
    return model.generate(**inputs, max_new_tokens=limit, **settings).tolist()


@pytest.fixture(scope="module")
def gpt2():
    return opened("gpt2", S.static_cache(slots=3, max_length=32))


@pytest.mark.parametrize("name", ["gpt2", "mistral", "alibi", "bloom", "t5", "bart"])
@pytest.mark.quick(name=["gpt2"])
def test_each_result_equals_that_prompt_run_alone(name):
    model, session = opened(name)
    session.optimize()
    session.apply(S.static_cache(slots=3, max_length=32))
    results = session.generate_many(PROMPTS, max_new_tokens=LIMITS, no_repeat_ngram_size=1)
    expected = [alone(model, session, *each, no_repeat_ngram_size=1) for each in zip(PROMPTS, LIMITS, strict=True)]
    assert [result.sequences.tolist() for result in results] == expected
    assert results[3].text == session.generate(PROMPTS[3], max_new_tokens=7, no_repeat_ngram_size=1).text


def test_an_image_reader_takes_features():
    model, session = opened("trocr", S.static_cache(slots=2, max_length=12))
    images = [{"pixel_values": each[None]} for each in source_for(model, 3)["pixel_values"]]
    results = session.generate_many(images, max_new_tokens=[6, 2, 4], no_repeat_ngram_size=1)
    for image, limit, result in zip(images, [6, 2, 4], results, strict=True):
        assert (
            result.sequences.tolist() == model.generate(**image, max_new_tokens=limit, no_repeat_ngram_size=1).tolist()
        )


def test_a_slot_goes_at_once_to_the_prompt_that_may_run_longest(gpt2):
    results = gpt2[1].generate_many(PROMPTS, max_new_tokens=LIMITS, suppress_tokens=[2])
    stays = [(stay.slot, stay.start, stay.end) for stay in results.stays]
    assert stays == [(1, 0, 11), (2, 10, 12), (1, 12, 12), (2, 0, 6), (0, 0, 14), (1, 11, 12), (2, 6, 10)]
    assert (results.steps, results.use) == (14, 38 / 42)


def test_an_end_token_frees_the_slot(gpt2):
    model, session = gpt2
    end = alone(model, session, PROMPTS[0], 3, no_repeat_ngram_size=1)[0][-1]
    settings = {"eos_token_id": [2, end], "no_repeat_ngram_size": 1}
    results = session.generate_many(PROMPTS, max_new_tokens=9, **settings)
    assert [each.sequences.tolist() for each in results] == [
        alone(model, session, each, 9, **settings) for each in PROMPTS
    ]
    assert results.stays[0].end == 2


def test_a_stop_string_ends_a_row(gpt2):
    model, session = gpt2
    settings = {"no_repeat_ngram_size": 1}
    settings["suppress_tokens"] = sorted(set(range(259)) - set(session.processor("abcdefghijkl")["input_ids"]))
    stop = session.generate("So", max_new_tokens=3, **settings).text[0][1:]
    (result,) = session.generate_many(["So"], max_new_tokens=[torch.tensor(9)], stop_strings=[stop], **settings)
    assert result.sequences.tolist() == alone(model, session, "So", 3, **settings)


def test_ids_and_chats_are_prompts_too_and_a_zero_is_no_padding(gpt2):
    model, session = gpt2
    chat, ids = [{"role": "u", "content": "hi"}], torch.tensor([[0, 7, 0, 9]])
    results = session.generate_many([ids[0].tolist(), ids, chat], max_new_tokens=np.int64(4))
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4).tolist()
    assert [each.sequences.tolist() for each in results[:2]] == [expected] * 2
    assert results[2].text == session.generate(chat, max_new_tokens=4).text


def test_sampling_follows_torchs_generator(gpt2):
    model, session = gpt2
    torch.manual_seed(1)
    (result,) = session.generate_many(["So"], max_new_tokens=8, do_sample=True, top_k=20)
    torch.manual_seed(1)
    assert result.sequences.tolist() == alone(model, session, "So", 8, do_sample=True, top_k=20)


def test_it_reads_well_and_plots_each_stay(gpt2):
    results = gpt2[1].generate_many(PROMPTS, max_new_tokens=LIMITS, suppress_tokens=[2])
    assert "14 steps on 3 slots, which were 90% in use" in str(results)
    figure = results.plot()
    assert [bar.get_width() for bar in figure.axes[0].patches] == [11, 6, 14, 4, 2, 1]
    assert figure._repr_png_()
    assert gpt2[1].generate_many(["$\\nothing$"], max_new_tokens=1).plot()._repr_png_()


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ("abc", {}, "list of prompts"),
        ([], {}, "empty"),
        (["a", ""], {}, "Prompt 1: A prompt is empty"),
        ([[3], []], {}, "Prompt 1: It is empty"),
        (["a", [999]], {}, "Prompt 1: .*outside the vocabulary"),
        ([["a", "b"]], {}, "batch of 2"),
        (["a", "b" * 31], {}, "Prompt 1: .*room for 33 tokens"),
        (["a", "b"], {"max_new_tokens": [1]}, "1 numbers for 2 prompts"),
        (["a"], {"max_new_tokens": 0}, "max_new_tokens must be"),
        (["a"], {"max_new_tokens": None}, "max_new_tokens must be"),
        (["a", "b"], {"max_new_tokens": b"ab"}, "max_new_tokens must be"),
        (["a", "b"], {"max_new_tokens": [np.ones(2, int), 2]}, "max_new_tokens must be"),
        (np.array(5), {}, "takes a list of prompts"),
        (["a"], {"num_beams": 2}, "cannot honour num_beams"),
        (["a"], {"top_q": 2}, "Did you mean"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(gpt2, prompts, settings, message, monkeypatch):
    monkeypatch.delattr(Runner, "run")
    with pytest.raises(nb.Error, match=message):
        gpt2[1].generate_many(prompts, **{"max_new_tokens": 2, **settings})


def test_it_says_which_surgery_it_needs():
    with pytest.raises(nb.Error, match="static_cache"):
        opened("gpt2")[1].generate_many(["a"], max_new_tokens=2)
