import random

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.runtime.runner import Runner
from tests.models import batch, exported


def random_settings(seed):
    choose = random.Random(seed)
    optional = {
        "repetition_penalty": choose.uniform(1, 2),
        "no_repeat_ngram_size": choose.randint(1, 3),
        "min_new_tokens": choose.randint(1, 3),
        "eos_token_id": choose.sample(range(259), 30),
        "suppress_tokens": choose.sample(range(259), 40),
        "forced_eos_token_id": 7,
        "bad_words_ids": [[5], [9, 11]],
        "use_cache": False,
    }
    beams = choose.randint(2, 4)
    mode = choose.choice(
        [
            {},
            {
                "num_beams": beams,
                "length_penalty": choose.uniform(0, 2),
                "num_return_sequences": choose.randint(1, beams),
            },
            {"num_beams": beams, "early_stopping": True},
            {"do_sample": True, "top_k": 8, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
            {"do_sample": True, "num_beams": beams},
        ]
    )
    return {"max_new_tokens": choose.randint(4, 12), **mode, **dict(choose.sample(sorted(optional.items()), 3))}


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.quick(seed=range(8))
def test_random_settings_give_the_tokens_of_transformers(seed):
    model, session = exported(("gpt2", "llama")[seed % 2])
    arguments = {**batch(1 + seed % 3, 5, padded=True, seed=seed), **random_settings(seed)}
    torch.manual_seed(seed)
    expected = model.generate(**arguments, return_dict_in_generate=True, output_scores=True)
    torch.manual_seed(seed)
    actual = session.generate(**arguments)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    if "num_beams" in arguments:
        np.testing.assert_allclose(actual.sequences_scores, expected.sequences_scores, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 9},
        {"guidance_scale": 1.5, "max_new_tokens": 6},
        {"prefill_chunk_size": 2, "max_new_tokens": 6},
        {"generation_config": transformers.GenerationConfig(num_beams=2, max_new_tokens=5)},
        {"prefix_allowed_tokens_fn": lambda row, ids: [10, 11, 12], "max_new_tokens": 4},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(3.0)], "max_new_tokens": 6},
    ],
    ids=lambda settings: next(iter(settings), "nothing"),
)
def test_other_ways_to_steer_it(settings):
    model, session = exported("gpt2")
    ids = batch(1, 5)["input_ids"]
    assert session.generate(ids, **settings).sequences.tolist() == model.generate(ids, **settings).tolist()


def test_without_a_mask_the_pad_token_marks_padding_as_in_transformers():
    model, session = exported("llama")
    ids = batch(3, 5, padded=True)["input_ids"]
    assert (
        session.generate(input_ids=ids, max_new_tokens=6).sequences.tolist()
        == model.generate(ids, max_new_tokens=6).tolist()
    )


def test_each_text_of_a_batch_continues_as_it_would_alone():
    _, session = exported("llama")
    prompts = ["a", "A longer prompt", [{"role": "user", "content": "Hi"}]]
    assert session.generate(prompts, max_new_tokens=5).text == [
        session.generate(one, max_new_tokens=5).text[0] for one in prompts
    ]


@pytest.mark.quick
def test_a_streamer_gets_each_token_as_it_comes():
    class Collecting(list):
        put = list.append

        def end(self):
            self.append("end")

    streamer = Collecting()
    result = exported("gpt2")[1].generate("Hi", max_new_tokens=3, streamer=streamer)
    assert [each.tolist() for each in streamer[1:-1]] == result.sequences[0, 2:, None].tolist()
    assert streamer[-1] == "end"


def test_a_stop_string_needs_no_tokenizer_argument():
    _, session = exported("gpt2")
    letters = [session.processor.convert_tokens_to_ids(letter) for letter in "ab"]
    result = session.generate("Hi", stop_strings="b", prefix_allowed_tokens_fn=lambda _, ids: [letters[len(ids) > 3]])
    assert result.text == ["aab"]


def test_sampling_repeats_under_a_seed_and_varies_without():
    _, session = exported("gpt2")

    def sampled(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return session.generate("Hi", do_sample=True, max_new_tokens=12).sequences.tolist()

    assert sampled(1) == sampled(1) != sampled()


def test_the_last_position_of_the_table_can_be_used():
    model, session = exported("gpt2")
    arguments = {**batch(1, 254), "max_new_tokens": 3}
    assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


def test_a_rotary_model_runs_past_its_declared_length_like_pytorch():
    model, session = exported("llama")
    arguments = {**batch(1, 260), "max_new_tokens": 3}
    assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give one prompt"),
        ({"inputs": "a", "input_ids": [[3]]}, "Give one prompt"),
        ({"inputs": ""}, "empty"),
        ({"inputs": ["a", ""]}, "empty"),
        ({"inputs": []}, "empty"),
        ({"inputs": ["a", None]}, "not None"),
        ({"inputs": 3}, "two axes"),
        ({"input_ids": [[]]}, "empty"),
        ({"input_ids": [[3], [3, 4]]}, "equal length"),
        ({"input_ids": [[3.5]]}, "integers"),
        ({"input_ids": [[3, 259]]}, "id 259, outside the vocabulary"),
        ({"input_ids": [[-1]]}, "id -1, outside the vocabulary"),
        ({"input_ids": [[3, 4]], "attention_mask": [[0, 0]]}, "all zeros"),
        ({"input_ids": [[3, 4]], "attention_mask": [[1]]}, r"needs \(1, 2\)"),
        ({"input_ids": [[3] * 254], "max_new_tokens": 4}, "257 positions, and the model's position table holds 256"),
        ({"input_ids": [[3] * 257]}, "position table"),
        ({"inputs": "a", "max_length": 300}, "position table"),
        ({"inputs": "abc", "max_length": 3}, "max_length is 3"),
        ({"inputs": "a", "max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ({"input_ids": [[3]], "pixel_values": np.zeros((1, 3, 8, 8))}, "takes no images.*Leave pixel_values= out"),
        ({"inputs": "a", "images": [np.zeros((8, 8, 3))]}, "takes no images"),
        ({"inputs": "a", "max_new_tokens": 0}, "max_new_tokens must be"),
        ({"inputs": "a", "num_beams": "4"}, "num_beams must be"),
        ({"inputs": "a", "num_beams": 10**9}, "num_beams must be"),
        ({"inputs": "a", "num_beams": 2, "num_return_sequences": 3}, "num_return_sequences"),
        ({"inputs": "a", "do_sample": True, "temperature": 0}, "temperature must be"),
        ({"inputs": "a", "do_sample": True, "top_p": 1.5}, "top_p must be"),
        ({"inputs": "a", "do_sample": True, "min_p": 7}, "min_p"),
        ({"inputs": "a", "eos_token_id": [2, 999]}, "eos_token_id holds 999"),
        ({"inputs": "a", "eos_token_id": [[1, 2], 3]}, "an id, or a list"),
        ({"inputs": "a", "generation_config": transformers.GenerationConfig(num_beam=2)}, "Did you mean 'num_beams'"),
        ({"inputs": "a", "output_attentions": True}, "output_attentions is not supported"),
        ({"inputs": "a", "cache_implementation": "static"}, "cache_implementation is not supported"),
        ({"inputs": "a", "penalty_alpha": 0.6, "top_k": 4}, "penalty_alpha is not supported"),
        ({"inputs": "a", "assistant_model": object()}, "assistant_model cannot be a"),
        (
            {"inputs": "a", "generation_config": transformers.GenerationConfig(assistant_early_exit=3)},
            "assistant_early_exit",
        ),
    ],
)
@pytest.mark.quick
def test_bad_input_is_refused_before_any_work(arguments, message, monkeypatch):
    _, session = exported("gpt2")
    monkeypatch.setattr(Runner, "__init__", lambda *_: pytest.fail("the graph was loaded"))
    with pytest.raises(nb.Error, match=message):
        session.generate(**arguments)


def test_an_unsupported_setting_in_the_models_own_config_is_named(tmp_path):
    exported("gpt2")[1].save(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"cache_implementation": "quantized"}')
    session = nb.load(tmp_path)
    with pytest.raises(nb.Error, match="pass cache_implementation=None"):
        session.generate("a")
    assert session.generate("a", cache_implementation=None, max_new_tokens=2).sequences.shape == (1, 3)


def test_the_models_own_config_may_name_tokens_outside_its_vocabulary_and_ask_for_hidden_states(tmp_path):
    exported("gpt2")[1].save(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 50256, "output_hidden_states": true}')
    assert nb.load(tmp_path).generate("a", pad_token_id=50256, max_new_tokens=2).sequences.shape == (1, 3)
