import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.surgery import generation_op
from nbtools.surgery.definition import SURGERIES
from tests.models import exported
from tests.surgery.in_graph.search_op.searches import searching


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt2", {"num_beam": 2}, "Did you mean 'num_beams'"),
        ("gpt2", {"num_beams": 129}, "num_beams=129"),
        ("gpt2", {"num_beams": "many"}, "num_beams='many'"),
        ("gpt2", {"num_beams": 2, "early_stopping": "never"}, "early_stopping='never'"),
        ("gpt2", {"num_beams": 2, "do_sample": True}, "samples with beams"),
        ("gpt2", {"num_beams": 2, "eos_token_id": [2, 3]}, "one end token"),
        ("gpt2", {"num_beams": 2, "max_length": 5000}, "4,096"),
        ("gpt2", {"num_beams": 2, "shared_buffer": True}, "wrong tokens"),
        ("gpt2", {"num_beams": 2, "shared_buffer": True, "masked_attention": True}, "wrong tokens"),
        ("gpt2", {"shared_buffer": True, "weights": "hoisted", "do_sample": True}, "weights='separate' and top_k=0"),
        ("gpt2", {"masked_attention": True}, "shared_buffer=True"),
        ("gpt2", {"num_return_sequences": 2}, "num_return_sequences=2"),
        ("gpt2", {"do_sample": True, "temperature": 0}, "temperature=0"),
        ("gpt2", {"do_sample": True, "top_p": 1.5}, "top_p=1.5"),
        ("gpt2", {"do_sample": True, "min_p": 0.1}, "no min_p"),
        ("gpt2", {"do_sample": True, "presence_penalty": 1}, "presence_mask=True"),
        ("gpt2", {"eos_token_id": 259}, "no id of the vocabulary"),
        ("gpt2", {"min_length": 9, "max_length": 8}, "min_length is above"),
        ("gpt2", {"bad_words_ids": [[4, 5]]}, "single tokens"),
        ("gpt2", {"vocab_size": 260}, "only 259"),
        ("gpt2", {"seed": 3}, "seed belongs to Sampling"),
        ("gpt2", {"output_sequences_scores": True}, "belongs to BeamSearch"),
        ("gpt2", {"encoder_decoder_init": True}, "encoder_decoder_init"),
        ("t5", {"do_sample": True}, "decoder-only"),
        ("t5", {"shared_buffer": True}, "wrong tokens"),
        ("whisper", {"weights": "hoisted"}, "weights='shared'"),
        ("whisper", {"language": "xx"}, "language 'xx'"),
        ("bart", {}, "generation_config sets it; pass forced_eos_token_id=None"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, settings, message):
    _, session = exported(name)
    with pytest.raises(nb.Error, match=message):
        session.apply(generation_op(**settings))
    assert not session.history


@pytest.mark.parametrize(
    ("name", "settings", "call", "message"),
    [
        ("gpt2", {}, {"num_beams": 2}, "num_beams is fixed"),
        ("t5", {"encoder_decoder_init": True}, {"max_new_tokens": 1}, "two new tokens"),
        ("gpt2", {}, {"do_sample": True}, "do_sample is fixed"),
        ("gpt2", {}, {"eos_token_id": 7}, "eos_token_id is fixed"),
        ("gpt2", {}, {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size is fixed"),
        ("gpt2", {}, {"suppress_tokens": [5]}, "vocab_mask=True"),
        ("gpt2", {}, {"vocab_mask": np.ones(259)}, "no input vocab_mask"),
        ("gpt2", {}, {"forced_eos_token_id": 2}, "no forced_eos_token_id"),
        ("gpt2", {}, {"output_scores": True}, "output_token_scores"),
        ("gpt2", {}, {"min_length": 9, "max_length": 8}, "min_length"),
        ("gpt2", {}, {"input_ids": np.zeros((1, 0), int)}, "input_ids"),
        ("gpt2", {"vocab_mask": True}, {"vocab_mask": np.ones(3)}, r"needs \(259,\)"),
        ("gpt2", {"vocab_mask": True}, {"vocab_mask": np.zeros(259)}, "leave no token"),
        ("gpt2", {"do_sample": True}, {"top_k": 3}, "top_k is fixed"),
        ("gpt2", {"custom_attention_mask": False}, {"attention_mask": [[0, 1]]}, "no attention_mask"),
        ("t5", {}, {"num_beams": 2, "early_stopping": True}, "early_stopping is fixed"),
        ("t5", {}, {"decoder_input_ids": [[0, 9]]}, "ignores decoder_input_ids"),
        ("t5", {}, {"max_new_tokens": 4096}, "4,096"),
        ("t5", {}, {"max_new_tokens": 4090, "num_beams": 128}, "set aside 4.3 GB"),
    ],
)
def test_a_call_that_the_file_cannot_honour_is_refused_by_name(name, settings, call, message):
    _, session = searching(name, **settings)
    with pytest.raises(nb.Error, match=message):
        session.generate(**{"input_ids": [[5, 6]], **call})


@pytest.mark.parametrize(
    ("port", "dims", "message"),
    [
        ("past_key_values.1.key", ["rows", "heads", "past", 8], "head size of 'past_key_values.1.key' as numbers"),
        ("past_key_values.2.value", ["rows", 2, "past", 8], r"'past_key_values.2.value' has \(2, 8\)"),
        ("logits", ["rows", "length", "tokens"], "vocabulary of 'logits' as a number"),
    ],
)
def test_a_port_that_breaks_the_contract_is_named(port, dims, message):
    @S.define(promise="interface")
    def reshape_port(draft):
        draft.allow_load_failure()
        (value,) = (each for each in (*draft.graph.inputs, *draft.graph.outputs) if each.name == port)
        value.shape = ir.Shape(dims)

    del SURGERIES["reshape_port"]
    _, session = exported("gpt2")
    session.apply(reshape_port())
    with pytest.raises(nb.Error, match=message):
        session.preview(generation_op())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("trocr", {}, "not pixel_values"),
        ("t5", {"layout": "merged"}, "merged"),
        ("t5", {"layout": "monolith"}, "no past"),
    ],
)
def test_a_model_that_fits_no_contract_is_refused(name, options, message):
    with pytest.raises(nb.Error, match=message):
        exported(name, **options)[1].preview(generation_op())


def test_the_step_states_what_still_differs():
    def said(**settings):
        return str(exported("gpt2")[1].preview(generation_op(**settings)))

    assert "place in the batch" in said(num_beams=2)
    hasty = said(num_beams=2, early_stopping=True)
    assert "length_penalty" in hasty
    assert "place in the batch" not in hasty
    assert "top_k=50 is applied before" in said(do_sample=True)
    assert "differs" not in said()
