"""What holds for every family. A new tiny model is tested by being in the registry."""

import numpy as np
import onnx
import pytest
import torch

import nbtools as nb
from tests.models import DECODERS, TINY, assert_close, batch, exported, fingerprint, finished, logits_of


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
            if past and cache.layers[0].keys.shape[2] != past:
                # PyTorch's sliding cache has dropped its start, and the graph takes the whole past.
                cache, expected = None, logits_of(model, input_ids=ids, attention_mask=mask)[:, past:]
                whole = session.run(input_ids=ids, attention_mask=mask, use_cache=True)["cache"]
                actual = session.run(**inputs, cache=[(k[:, :, :past], v[:, :, :past]) for k, v in whole])["logits"]
            else:
                actual = session.run(**inputs, cache=cache)["logits"]
                expected = logits_of(model, **inputs, cache=cache)
            real = mask[:, past:].numpy() == 1
            assert np.isfinite(actual).all()
            assert_close(actual[real], expected[real])


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("beams", [1, 3])
def test_generates_the_tokens_of_transformers_on_a_padded_batch(name, beams):
    model, session = exported(name)
    arguments = {**batch(3, 6, padded=True), "num_beams": beams, "max_new_tokens": 24, "no_repeat_ngram_size": 2}
    assert session.generate(**arguments).sequences.tolist() == model.generate(**arguments).tolist()


@pytest.mark.parametrize("name", TINY)
def test_parity_passes_on_its_own_samples(name):
    assert exported(name)[1].parity().finding == "rounding"


@pytest.mark.parametrize("name", TINY)
def test_is_standard_onnx_that_runs_again_after_a_save(name, tmp_path):
    model, session = exported(name)
    session.save(tmp_path)
    for file in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
    assert {node.domain for graph in session.bundle.values() for node in graph.graph.all_nodes()} == {""}
    assert nb.load(tmp_path).parity(reference=model).ok


@pytest.mark.parametrize("name", TINY)
def test_needs_no_plain_trace(name):
    assert not [note for note in finished(name).finish().record.notes if "plain trace" in note]


@pytest.mark.parametrize("name", TINY)
def test_leaves_the_model_as_found(name):
    model = nb.tiny(name).train()
    before, generator = fingerprint(model), torch.get_rng_state()
    nb.export(model).parity(max_new_tokens=2)
    assert fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_an_unknown_tiny_model_offers_the_nearest():
    with pytest.raises(nb.Error, match="Did you mean 'llama'"):
        nb.tiny("lama")
