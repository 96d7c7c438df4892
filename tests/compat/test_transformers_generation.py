"""transformers still has, and still calls, each private hook of `generate` that the adapters rely on."""

import inspect
from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers import GenerationMixin
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

import nbtools as nb
from nbtools.compat.transformers_generation import (
    GenerationHooks,
    SpeechGenerationHooks,
    get_eos_token_ids,
    get_pad_token_id,
    prepare_position_ids,
)

pytestmark = pytest.mark.quick

PROMPT = torch.tensor([[5, 6]])


def list_overrides(hooks):
    return [name for name, each in vars(hooks).items() if name.startswith("_") and inspect.isfunction(each)]


def hooked(name, **hooks):
    model = nb.tiny(name)
    model.__class__ = type("Hooked", (GenerationHooks, type(model)), hooks)
    return model


@pytest.mark.parametrize(
    ("base", "name"),
    [
        *((GenerationMixin, name) for name in list_overrides(GenerationHooks)),
        *((WhisperGenerationMixin, name) for name in list_overrides(SpeechGenerationHooks)),
    ],
)
def test_each_overridden_method_exists_and_is_called(base, name):
    assert inspect.isfunction(getattr(base, name))
    sources = "".join(inspect.getsource(inspect.getmodule(each)) for each in (GenerationMixin, base))
    assert f"self.{name}(" in sources or f'"{name}"' in sources


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_search_gets_the_cache_the_special_tokens_and_the_prefill(num_beams):
    cache, events = transformers.DynamicCache(), []

    @contextmanager
    def prefill_context(self, model_kwargs):
        events.append("prefill")
        yield

    def run_search(self, input_ids, call):
        config = call["generation_config"]
        assert call["cache"] is cache
        assert (get_eos_token_ids(config), get_pad_token_id(config)) == ([7, 8], 9)
        return self.run_prefill(input_ids, call)

    model = hooked("gpt2", create_cache=lambda *_: cache, prefill_context=prefill_context, run_search=run_search)
    logits = model.generate(PROMPT, max_new_tokens=2, num_beams=num_beams, eos_token_id=[7, 8], pad_token_id=9)
    assert (len(logits), logits.shape[-1], events) == (num_beams, model.config.vocab_size, ["prefill"])


def test_the_encoder_can_be_skipped():
    model = hooked(
        "t5",
        prepare_encoder=lambda self, ids, model_kwargs: {**model_kwargs, "encoder_outputs": {"kept": ids}},
        run_search=lambda self, input_ids, call: call["encoder_outputs"],
    )
    assert model.generate(PROMPT, max_new_tokens=2)["kept"].tolist() == PROMPT.tolist()


def test_a_custom_loop_keeps_the_tokenizer_of_its_stop_strings():
    model = hooked("gpt2")
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "c": 2, "d": 3, "e": 4, "f": 5}, merges=[])
    criteria = model.generate(
        PROMPT,
        max_new_tokens=2,
        stop_strings="a",
        tokenizer=tokenizer,
        custom_generate=lambda model, input_ids, stopping_criteria, **_: stopping_criteria,
    )
    assert any(isinstance(each, transformers.StopStringCriteria) for each in criteria)


def test_a_speech_model_reports_its_prefix():
    model = nb.tiny("whisper")
    model.__class__ = type("Hooked", (SpeechGenerationHooks, type(model)), {})
    model.generate(torch.zeros(1, 8, 100), language="de", max_new_tokens=1)
    assert model.prefix_tokens[0][1] == model.generation_config.lang_to_id["<|de|>"]


def test_the_first_positions_have_a_row_for_each_axis_after_the_plain_count():
    inputs = {"input_ids": torch.tensor([[0, 5, 6]]), "attention_mask": torch.tensor([[0, 1, 1]])}
    assert prepare_position_ids(nb.tiny("gpt2"), inputs).tolist() == [[0, 0, 1]]
    assert prepare_position_ids(nb.tiny("qwen2_5_vl"), inputs).tolist() == [[[0, 0, 1]]] * 4
