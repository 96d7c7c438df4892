"""Prompts that are padded on the right, or have holes in their mask."""

from pathlib import Path

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools.parity.text.in_graph import can_generate
from nbtools.session.workspace import Workspace
from nbtools.surgery import generation_loop, generation_op, multi_head_attention
from tests.models import batch, exported, source_for
from tests.surgery.in_graph.configured import run_file, with_facts
from tests.surgery.in_graph.loop.files import File, in_one_window

MASK = torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 0], [0, 1, 0, 1, 1, 0], [1, 0, 0, 1, 1, 1]])
PROMPTS = {"input_ids": batch(5, 6)["input_ids"] * MASK, "attention_mask": MASK}
SEARCHES = {"greedy": {}, "beams": {"num_beams": 3}, "sampling": {"do_sample": True, "top_k": 1}}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_the_tokens_are_those_of_transformers(surgery, search):
    model, session = exported("gpt2")
    session.apply(surgery(**SEARCHES[search]))
    expected = model.generate(**PROMPTS, **SEARCHES[search], max_new_tokens=6)
    np.testing.assert_array_equal(session.generate(**PROMPTS, max_new_tokens=6).sequences, expected)
    np.testing.assert_array_equal(run_file(session, PROMPTS, 6), expected)
    if surgery is generation_op:
        np.testing.assert_array_equal(run_file(session, {"input_ids": PROMPTS["input_ids"]}, 6), expected)


@pytest.mark.parametrize(
    "variant", [{}, {"shared_buffer": True}, {"shared_buffer": True, "masked_attention": True}], ids=str
)
def test_so_are_those_of_the_variants_after_optimize(variant):
    model, session = exported("llama")
    session.optimize()
    session.apply(generation_op(**variant))
    settings = {"max_new_tokens": 6, "repetition_penalty": 1.5}
    expected = model.generate(**PROMPTS, **settings)
    np.testing.assert_array_equal(session.generate(**PROMPTS, **settings).sequences, expected)


def test_a_pad_token_that_also_ends_a_text_needs_a_mask_after_the_start():
    model, session = exported("gpt2")
    session.apply(generation_op(eos_token_id=0))
    expected = model.generate(**PROMPTS, eos_token_id=0, max_new_tokens=6)
    np.testing.assert_array_equal(run_file(session, PROMPTS, 6), expected)
    ids = PROMPTS["input_ids"]
    unmasked = model.generate(ids, eos_token_id=0, max_new_tokens=6)
    np.testing.assert_array_equal(session.generate(input_ids=ids, max_new_tokens=6).sequences, unmasked)
    with pytest.raises(Exception, match="needs an attention_mask"):
        run_file(session, {"input_ids": ids}, 6)
    session.apply(generation_op(eos_token_id=0, custom_attention_mask=False))
    assert not can_generate(session.bundle, ids.numpy(), MASK.numpy(), 6)
    with pytest.raises(nb.Error, match="no attention_mask"):
        session.generate(**PROMPTS, max_new_tokens=6)
    left = batch(3, 6, padded=True)
    assert can_generate(session.bundle, *(tensor.numpy() for tensor in left.values()), 6)
    expected = model.generate(**left, eos_token_id=0, max_new_tokens=6)
    np.testing.assert_array_equal(run_file(session, {"input_ids": left["input_ids"]}, 6), expected)


@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_a_model_whose_generate_counts_the_padding_is_followed(surgery):
    model, session = exported("gpt2")
    session = with_facts(session, generate_positions="count")
    session.apply(surgery())
    expected = model.generate(**PROMPTS, position_ids=torch.arange(6).repeat(5, 1), max_new_tokens=6)
    assert not torch.equal(expected, model.generate(**PROMPTS, max_new_tokens=6))
    np.testing.assert_array_equal(run_file(session, PROMPTS, 6), expected)


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_the_loop_takes_such_a_prompt_for_the_decoder_of_an_encoder_decoder(name):
    model, session = exported(name)
    session.apply(generation_loop())
    ids = PROMPTS["input_ids"].clone()
    ids[:, 0] = model.generation_config.decoder_start_token_id
    inputs = {**source_for(model, 5), "decoder_input_ids": ids, "decoder_attention_mask": MASK, "max_new_tokens": 6}
    found, expected = File(session)(**inputs), model.generate(**inputs, **in_one_window(model))
    np.testing.assert_array_equal(found.get("prefixed_sequences", found["sequences"]), expected.sequences)


@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_padding_that_fills_the_attention_window_is_followed_or_fails_in_the_file(surgery):
    model, session = exported("mistral")
    window = model.config.sliding_window

    def pad(count):
        mask = (torch.arange(window + 3) < torch.tensor([[window + 3], [window + 3 - count]])).long()
        return {"input_ids": batch(2, window + 3)["input_ids"] * mask, "attention_mask": mask}

    session.apply(surgery())
    np.testing.assert_array_equal(run_file(session, pad(window), 4), model.generate(**pad(window), max_new_tokens=4))
    session.apply(multi_head_attention())
    shorter = pad(window - 1)
    np.testing.assert_array_equal(run_file(session, shorter, 4), model.generate(**shorter, max_new_tokens=4))
    with pytest.raises(Exception, match=f"fewer than {window} tokens of padding"):
        run_file(session, pad(window), 4)


def test_a_file_of_the_first_release_refuses_right_padding_until_it_is_built_again():
    session = nb.load(Path(__file__).parents[2] / "bundle/format_1_kinds/search_operator")
    prompts = {"input_ids": [[5, 6, 0]], "attention_mask": [[1, 1, 0]], "max_new_tokens": 4}
    with pytest.raises(nb.Error, match="Apply generation_op again"):
        session.generate(**prompts)
    search = session.bundle.search
    expected = nb.Session(inner := session.bundle.inside, Workspace(inner, None)).generate(**search.settings | prompts)
    session.apply(generation_op(**search.step.parameters))
    np.testing.assert_array_equal(session.generate(**prompts).sequences, expected.sequences)
