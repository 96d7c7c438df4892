"""What holds for every family. A new tiny model is tested by being in the registry.

That an export leaves the model as found is checked by `exported` itself, which saves a second export of each.
"""

import numpy as np
import onnx
import pytest
import torch

import nbtools as nb
from tests.models import (
    DECODERS,
    ENCODER_DECODERS,
    TINY,
    altered,
    assert_close,
    batch,
    exported,
    logits_of,
    prompts_for,
    source_for,
)


@pytest.mark.quick
def test_no_tiny_model_drops_out_of_the_lists_that_these_tests_run_over():
    assert {"gpt2", "llama", "opt", "mistral", "falcon"} <= set(DECODERS)
    assert {"t5", "mt5", "bart", "whisper", "trocr", "vision-encoder-decoder", "pix2struct"} <= set(ENCODER_DECODERS)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_decoder_matches_pytorch_at_every_size(name, rows):
    model, session = exported(name)
    for length in (1, 2, 17):
        for past in (0, 1, 9):
            ids, mask = batch(rows, past + length, padded=True).values()
            with torch.no_grad():
                cache = model(input_ids=ids[:, :past], attention_mask=mask[:, :past]).cache if past else None
            inputs = {"input_ids": ids[:, past:], "attention_mask": mask}
            actual = session.run(**inputs, cache=cache)["logits"]
            expected = logits_of(model, **inputs, cache=cache)
            real = mask[:, past:].numpy() == 1
            assert np.isfinite(actual).all()
            assert_close(actual[real], expected[real])


@pytest.mark.parametrize("name", ENCODER_DECODERS)
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_an_encoder_decoder_matches_pytorch_at_every_size(name, rows):
    model, session = exported(name)
    for length, past, source_length in ((1, 0, 2), (2, 1, 17), (17, 0, 1), (1, 9, 30), (2, 30, 6)):
        source, ids = source_for(model, rows, source_length), batch(rows, past + length)["input_ids"]
        cache = session.run(**source, decoder_input_ids=ids[:, :past], use_cache=True)["cache"] if past else None
        actual = session.run(**source, decoder_input_ids=ids[:, past:], cache=cache)["logits"]
        assert_close(actual, logits_of(model, **source, decoder_input_ids=ids)[:, past:])


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.quick(name=["gpt2", "llama", "t5", "whisper"])
def test_generates_the_tokens_of_transformers_on_a_padded_batch(name, beams):
    model, session = exported(name)
    arguments = {**prompts_for(model, 3), "num_beams": beams, "max_new_tokens": 24, "no_repeat_ngram_size": 2}
    assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


@pytest.mark.parametrize("name", TINY)
def test_parity_passes_on_its_own_samples(name):
    assert exported(name)[1].parity().finding == "rounding"


@pytest.mark.parametrize("name", TINY)
@pytest.mark.quick(name=["llama"])
def test_parity_sees_a_fault_in_the_first_and_in_the_last_matrix(name):
    model, session = exported(name)
    used = {weight for graph in session.bundle.values() for weight in graph.graph.initializers}
    matrices = [path for path, weight in model.named_parameters() if weight.ndim == 2 and path in used]
    for path in (matrices[0], matrices[-1]):
        assert session.parity(reference=altered(model, path, lambda weight: weight.flip(1))).finding == "broken"


@pytest.mark.parametrize("name", TINY)
def test_no_weight_is_stored_twice(name):
    assert exported(name)[1].sizes().wasted_bytes == 0


@pytest.mark.parametrize("name", TINY)
@pytest.mark.quick(name=["gpt2", "t5", "whisper"])
def test_is_standard_onnx_that_runs_again_after_a_save(name, tmp_path):
    model, session = exported(name)
    files = list(session.save(tmp_path).glob("*.onnx"))
    assert len(files) == len(session.bundle)
    for file in files:
        onnx.checker.check_model(file, full_check=True)
    assert {node.domain for graph in session.bundle.values() for node in graph.graph.all_nodes()} == {""}
    assert nb.load(tmp_path).parity(reference=model).ok


@pytest.mark.parametrize("name", TINY)
def test_needs_no_plain_trace(name):
    assert not [note for note in exported(name)[1].record.notes if "plain trace" in note]


def test_an_unknown_tiny_model_offers_the_nearest():
    with pytest.raises(nb.Error, match="Did you mean 'llama'"):
        nb.tiny("lama")
