"""A long prompt runs in chunks, and gives what PyTorch gives in one pass. Here a chunk has four tokens."""

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.data.dummy_media import draw_prompts
from nbtools.generation import limits
from nbtools.runtime import chunks
from nbtools.runtime.runner import Runner
from tests.models import assert_close, batch, exported, logits_of
from tests.rope import BUILDERS, FORMS, exported_rope

SIZE = 4
NEW = {"max_new_tokens": 4, "min_new_tokens": 4}


@pytest.fixture
def widths(monkeypatch):
    """Makes the chunks short, and collects how many tokens each run of a decoder gets."""
    found, run = [], Runner.run

    def noting(self, feeds, **keywords):
        if "attention_mask" in feeds:
            found.append(feeds.get("inputs_embeds", feeds.get("input_ids")).shape[1])
        return run(self, feeds, **keywords)

    def start():
        monkeypatch.setattr(chunks, "CHUNK_SIZE", SIZE)
        monkeypatch.setattr(Runner, "run", noting)
        return found

    return start


def pad(length, *paddings):
    """One prompt for each (left, right) padding."""
    inputs = batch(len(paddings), length)
    for row, (left, right) in zip(inputs["attention_mask"], paddings, strict=True):
        row[:left] = row[length - right :] = 0
    return inputs


# One row has whole chunks of padding.
LEFT_PADDED = pad(23, (0, 0), (10, 0), (3, 0))


def assert_generates_as(model, session, inputs, **settings):
    expected = model.generate(**inputs, **NEW, **settings, output_logits=True, return_dict_in_generate=True)
    np.testing.assert_array_equal(session.generate(**inputs, **NEW, **settings).sequences, expected.sequences)
    logits = session.generate(**inputs, **NEW, **settings, output_logits=True).logits
    assert_close(logits[0], expected.logits[0].numpy())


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("llama", form) for form in FORMS),
        *((name, form) for name in ("mistral", "mamba2", "qwen3_5_text") for form in ("fresh", "optimized")),
    ],
)
def test_searches_give_pytorchs_tokens(name, form, widths):
    model, session = exported(name)
    FORMS[form](session)
    found = widths()
    assert_generates_as(model, session, batch(1, 21))
    assert_generates_as(model, session, LEFT_PADDED)
    assert_generates_as(model, session, LEFT_PADDED, num_beams=2)
    assert max(found) == SIZE


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", BUILDERS)
def test_every_chunk_gets_the_rope_frequencies_of_the_whole_prompt(kind, form, widths):
    session = exported_rope(kind)
    FORMS[form](session)
    found = widths()
    # In the second, the KV cache is rebuilt on the way.
    for inputs, beams in ((batch(1, 21), 1), (batch(2, 15, padded=True), 1), (LEFT_PADDED, 2)):
        assert_generates_as(BUILDERS[kind](), session, inputs, num_beams=beams)
    assert max(found) == SIZE + 1


def test_run_returns_every_position_and_the_cache_and_an_exposed_value(widths):
    model, session = exported("llama")
    session.apply(S.expose("model.layers.0.mlp"))
    inputs = batch(2, 19)
    at_once = session.run(**inputs, use_cache=True)
    found = widths()
    outputs = session.run(**inputs, use_cache=True)
    assert max(found) == SIZE
    assert_close(outputs["logits"], logits_of(model, **inputs))
    for name in outputs:
        assert_close(np.array(outputs[name]), np.array(at_once[name]))


def test_last_token_logits_are_those_of_the_chunk_in_which_a_row_ends(widths):
    model, session = exported("llama")
    session.apply(S.last_token_logits())
    inputs, found = pad(19, (0, 0), (0, 11), (0, 6)), widths()
    assert_close(session.run(**inputs)["logits"][:, 0], logits_of(model, **inputs)[[0, 1, 2], [18, 7, 12]])
    assert max(found) == SIZE


def test_drafts_and_slots_and_parity_use_chunks_too(widths):
    model, session = exported("llama")
    _, draft = exported("gpt2")
    inputs, found = batch(1, 21), widths()
    expected = model.generate(**inputs, **NEW).numpy()
    result = session.generate(**inputs, **NEW, assistant_model=draft, num_assistant_tokens=2)
    np.testing.assert_array_equal(result.sequences, expected)
    assert session.parity(**inputs).finding == "rounding"
    session.apply(S.static_cache(slots=2, max_length=32))
    np.testing.assert_array_equal(session.generate_many(inputs["input_ids"].tolist(), **NEW)[0].sequences, expected)
    assert max(found) == SIZE


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_images_keep_their_positions_and_are_not_cut_where_their_tokens_see_each_other(name, widths):
    model, session = exported(name)
    found = widths()
    for images in ([3], [1, 2]):
        inputs = {key: torch.tensor(array) for key, array in draw_prompts(session.bundle.spec, images).items()}
        found.clear()
        assert_generates_as(model, session, inputs)
        assert max(found) < inputs["input_ids"].shape[1]


def test_inspect_keeps_the_prompt_in_one_pass(widths):
    _, session = exported("llama")
    widths()
    assert session.inspect(**batch(1, 21))["logits"].shape[1] == 21


@pytest.mark.parametrize("form", ["fresh", "optimized"])
def test_the_estimate_grows_with_the_length(form, monkeypatch):
    _, session = exported("llama")
    FORMS[form](session)
    estimates = {}

    def refuse(needed, *_):
        estimates[length] = needed
        raise nb.Error("Too large.")

    monkeypatch.setattr(limits, "check_memory", refuse)
    for length in (4000, 16000):
        with pytest.raises(nb.Error, match="Too large"):
            session.generate(**batch(1, length), max_new_tokens=1)
    assert 2.5 < estimates[16000] / estimates[4000] < 5
