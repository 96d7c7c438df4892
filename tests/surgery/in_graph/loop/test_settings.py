"""Each setting is honoured or refused by name: when the file is made, by `generate`, and by the file itself."""

import json
from dataclasses import replace

import numpy as np
import pytest
from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import nbtools as nb
from nbtools.data.generation_settings import PYTHON_SETTINGS, SEARCH_SETTINGS
from nbtools.models.whisper.prompt import LANGUAGE_CODES
from nbtools.session.workspace import Workspace
from nbtools.surgery import generation_loop
from nbtools.surgery.in_graph.loop.settings import LoopSettings
from tests.models import batch, exported, prompts_for
from tests.surgery.in_graph.loop.files import File, assert_same_search, common_tokens, looped, plainly

PROMPT = batch(2, 5, padded=True)


def configured(name, **settings):
    model, session = exported(name)
    config = json.dumps({**json.loads(session.bundle.assets["generation_config.json"]), **settings}).encode()
    bundle = replace(session.bundle, assets={**session.bundle.assets, "generation_config.json": config})
    return model, nb.Session(bundle, Workspace(bundle, model))


def test_the_call_lies_over_the_surgery_and_that_over_the_model_s_config():
    saved = {"num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1, "length_penalty": 0.0}
    chosen = {"repetition_penalty": 2, "no_repeat_ngram_size": None, "eos_token_id": common_tokens("gpt2")[:2]}
    model, session = configured("gpt2", **saved)
    session.apply(generation_loop(**chosen))
    in_force = {**saved, **chosen, "repetition_penalty": 2.0, "max_new_tokens": 8}
    assert_same_search(File(session)(**PROMPT, max_new_tokens=8), plainly(model, PROMPT, **in_force))
    for call in ({}, {"num_beams": 5, "eos_token_id": None, "repetition_penalty": None}):
        found = session.generate(**PROMPT, max_new_tokens=8, **call)
        assert_same_search(vars(found), plainly(model, PROMPT, **{**in_force, **call}))


def test_generate_gives_the_scores_and_the_beam_of_each_step():
    model, session = looped("t5", "beams")
    inputs = prompts_for(model, 2)
    found = session.generate(**inputs, max_length=6, output_scores=True)
    expected = plainly(model, inputs, max_length=6, num_beams=3)
    np.testing.assert_allclose(found.scores, np.stack(expected.scores), atol=1e-4)
    np.testing.assert_array_equal(found.beam_indices, expected.beam_indices)


def test_a_model_that_samples_by_itself_gets_a_file_that_does():
    _, session = configured("gpt2", do_sample=True, top_k=3)
    session.apply(generation_loop(num_return_sequences=4))
    found = session.generate(**PROMPT, max_new_tokens=1, output_scores=True, eos_token_id=np.array([2, 3]))
    assert np.isfinite(found.scores[0]).sum(axis=1).tolist() == [3] * 8
    assert "Sampling was off" in session.parity(max_new_tokens=2).verdict


def test_a_decoder_s_prompt_can_be_given():
    model, session = looped("bart", "beams")
    inputs = {**prompts_for(model, 2), "decoder_input_ids": batch(2, 3)["input_ids"], "max_new_tokens": 5}
    assert_same_search(vars(session.generate(**inputs)), plainly(model, inputs, num_beams=3))


@pytest.mark.parametrize(
    "settings",
    [{}, {"language": "German"}, {"task": "translate"}, {"language": "zh", "num_beams": 2, "num_return_sequences": 2}],
    ids=str,
)
def test_whisper_has_its_prompt_and_returns_the_text_alone(settings):
    model, session = exported("whisper")
    timestamps = list(range(265, model.config.vocab_size))
    end = common_tokens("whisper")[0]
    settings = {**settings, "suppress_tokens": timestamps, "eos_token_id": end, "max_new_tokens": 9}
    session.apply(generation_loop(**settings))
    inputs = prompts_for(model, 4)
    found, expected = File(session)(**inputs, max_new_tokens=9), model.generate(**inputs, **settings)
    np.testing.assert_array_equal(found["sequences"], expected)
    np.testing.assert_array_equal(session.generate(**inputs).sequences, expected)
    assert_same_search(found, plainly(model, inputs, **settings))


def test_whisper_s_language_names_are_those_of_transformers():
    assert LANGUAGE_CODES == TO_LANGUAGE_CODE


def test_every_setting_of_transformers_has_been_thought_of():
    harmless = (
        "max_length use_cache cache_implementation cache_config max_cache_len output_attentions output_hidden_states "
        "return_dict_in_generate compile_config disable_compile continuous_batching_config prefill_chunk_size "
        "transformers_version is_assistant max_matching_ngram_size target_lookbehind speculation_type"
    )
    known = {*LoopSettings.model_fields, *SEARCH_SETTINGS, *PYTHON_SETTINGS, *harmless.split()}
    fields = {name for name in vars(GenerationConfig()) if not name.startswith(("_", "assistant_", "num_assistant"))}
    assert fields <= known


UNSUPPORTED = [
    {"bad_words_ids": [[5]]},
    {"sequence_bias": [[[5], 2.0]]},
    {"min_p": 0.1, "do_sample": True},
    {"typical_p": 0.5, "do_sample": True},
    {"renormalize_logits": True},
    {"exponential_decay_length_penalty": [2, 1.5]},
    {"guidance_scale": 2.0},
    {"stop_strings": ["a"]},
    {"max_time": 1.0},
]


@pytest.mark.parametrize("settings", UNSUPPORTED, ids=str)
def test_any_other_active_setting_is_refused_by_name(settings):
    name = next(iter(settings))
    with pytest.raises(nb.Error, match=name):
        exported("gpt2")[1].preview(generation_loop(**settings))
    with pytest.raises(nb.Error, match=f"generation_config sets it; pass {name}=None"):
        configured("gpt2", **settings)[1].preview(generation_loop())
    with pytest.raises(nb.Error, match=name):
        looped("gpt2", "sampling")[1].generate(**PROMPT, **settings)


def test_a_setting_of_the_model_s_can_be_switched_off():
    model, session = configured("gpt2", bad_words_ids=[[5]], min_p=0.2, temperature=0.0)
    session.apply(generation_loop(bad_words_ids=None))
    assert_same_search(vars(session.generate(**PROMPT, max_new_tokens=4)), plainly(model, PROMPT, max_new_tokens=4))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt2", {"num_beam": 2}, "Did you mean 'num_beams'"),
        ("gpt2", {"num_beams": "4"}, "num_beams='4'"),
        ("gpt2", {"num_beams": 0}, "num_beams=0"),
        ("gpt2", {"num_return_sequences": 2}, "needs as many beams"),
        ("gpt2", {"do_sample": True, "temperature": 0}, "temperature=0"),
        ("gpt2", {"do_sample": True, "top_p": 1.5}, "top_p=1.5"),
        ("gpt2", {"eos_token_id": [2, 259]}, "eos_token_id holds 259"),
        ("gpt2", {"max_length": 9}, "Pass max_new_tokens"),
        ("gpt2", {"forced_eos_token_id": 2, "suppress_tokens": [2]}, "leaves no token"),
        ("gpt2", {"language": "de"}, "setting 'language'"),
        ("whisper", {"language": "klingon"}, "Unknown language"),
        ("whisper", {"task": "sing"}, "Unknown task"),
        ("whisper", {"return_timestamps": True}, "return_timestamps"),
        ("whisper", {"temperature": 0.5, "num_beams": 2}, "drops its beams"),
    ],
    ids=str,
)
def test_a_wrong_value_is_refused_before_the_file_is_made(name, settings, message):
    with pytest.raises(nb.Error, match=message):
        exported(name)[1].preview(generation_loop(**settings))


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("greedy", {"num_beams": 2}, r"generation_loop\(num_beams=2\)"),
        ("beams", {"num_beams": 1}, "num_beams=1"),
        ("greedy", {"do_sample": True}, "do_sample=True"),
        ("greedy", {"streamer": "any"}, "streamer"),
        ("greedy", {"max_new_tokens": 999}, "position table"),
        ("sampling", {"seed": -1}, "seed must be"),
    ],
    ids=str,
)
def test_generate_refuses_what_the_file_cannot_do(form, settings, message):
    with pytest.raises(nb.Error, match=message):
        looped("gpt2", form)[1].generate(**PROMPT, **settings)


def test_long_audio_is_refused():
    model, session = looped("whisper")
    with pytest.raises(nb.Error, match="over 30 seconds"):
        session.generate(input_features=prompts_for(model, 1)["input_features"].repeat(1, 1, 2))


def test_the_file_itself_names_a_wrong_input():
    file, empty = File(looped("gpt2", "sampled beams")[1]), np.zeros((1, 0), np.int64)
    for wrong, message in [
        ({"input_ids": empty, "attention_mask": empty}, "the prompt"),
        ({"input_ids": empty.T, "attention_mask": empty.T}, "must not be empty"),
        ({"input_ids": -PROMPT["input_ids"]}, "ids of the vocabulary"),
        ({"attention_mask": 0 * PROMPT["attention_mask"]}, "a token in each row"),
        ({"attention_mask": PROMPT["attention_mask"][:1]}, "must have the shape"),
        ({"max_new_tokens": 0}, "max_new_tokens must be above 0"),
        ({"max_new_tokens": 253}, "fit into 256 positions"),
        ({"num_beams": 0}, "num_beams"),
        ({"num_return_sequences": 3}, "from 1 to num_beams"),
        ({"temperature": 0.0}, "temperature must be above 0"),
        ({"top_p": float("nan")}, "top_p must be"),
    ]:
        with pytest.raises(Exception, match=message):
            file(**{**PROMPT, "max_new_tokens": 2, **wrong})
    assert file(**PROMPT, max_new_tokens=252, min_new_tokens=252)["sequences"].shape == (2, 257)
