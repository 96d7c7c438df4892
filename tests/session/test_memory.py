"""The weights of a whole job stay in temporary files, and what would not fit is refused."""

import gc
import sys

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from benchmarks.memory import read_undroppable_bytes, write_checkpoint
from nbtools import surgery as S
from nbtools.base import mapped_arrays, memory
from nbtools.base.mapped_arrays import is_mapped, is_mapped_address
from nbtools.conversion.loading import estimate
from nbtools.conversion.loading.estimate import LargeModelWarning
from nbtools.graph.weights import stored_tensors, weight_bytes
from nbtools.runtime import engine

pytestmark = [pytest.mark.quick, pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's /proc.")]

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 16_000}
PROMPT = {"input_ids": [[5, 6, 7]], "max_new_tokens": 2}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    if mapped_arrays.find_temporary_folder() is None:
        pytest.skip("There is no disk for temporary files.")
    folder = tmp_path_factory.mktemp("checkpoint")
    write_checkpoint(folder, "bfloat16", **SIZES, tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="module")
def exported(checkpoint):
    """The export of a model for which the page cache is too small, so that PyTorch reads the graph's matrices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimate, "_USABLE_PAGE_CACHE", 0)
        export = nb.stepwise(checkpoint)
        export.finish()
    return export


def list_large_arrays(bundle):
    tensors = (tensor for model in bundle.values() for _, tensor in stored_tensors(model))
    return [each.numpy() for each in tensors if each.nbytes >= mapped_arrays.MIN_MAPPED_BYTES]


def measure_growth(work):
    gc.collect()
    memory.release_freed_memory()
    before = read_undroppable_bytes("self")
    result = work()
    memory.release_freed_memory()
    return read_undroppable_bytes("self") - before, result


@pytest.mark.parametrize("is_live", [False, True])
def test_the_reference_is_widened_into_files_with_the_same_values(is_live, checkpoint):
    stored = transformers.LlamaForCausalLM.from_pretrained(checkpoint)
    export = nb.stepwise(stored if is_live else checkpoint)
    assert "fits here with up to about" in repr(export.next())
    weights = dict(export.model.named_parameters())
    assert weights.keys() == dict(stored.named_parameters()).keys()
    for name, weight in stored.named_parameters():
        assert weight.dtype == torch.bfloat16 and torch.equal(weight.float(), weights[name])
        assert is_mapped_address(weights[name].data_ptr()) == (weight.ndim == 2)


def test_every_step_and_a_loaded_folder_keep_their_weights_in_files(exported, tmp_path):
    session = exported.finish()
    session.optimize()
    session.apply(S.pad_vocab(multiple=1024))
    lossy = [session.preview(each) for each in (S.quantize_weights(), S.quantize_dynamic(exclude=[]))]
    states = [*(step.after for step in (*session.history, *lossy)), nb.load(session.save(tmp_path)).bundle]
    for arrays in map(list_large_arrays, states):
        assert arrays and all(is_mapped(each) and not each.flags.writeable for each in arrays)


def test_pytorch_reads_the_graphs_file_and_cannot_write_to_it(exported):
    name = "model.layers.0.mlp.up_proj.weight"
    weight = exported.model.get_parameter(name).detach()
    (graph,) = exported.finish().bundle.values()
    stored, before = graph.graph.initializers[name].const_value.numpy(), weight.clone()
    assert weight.T.is_contiguous()
    weight.neg_()
    is_unchanged = np.array_equal(stored, before.numpy().T)
    weight.neg_()
    assert is_unchanged


def test_parity_of_a_large_model_copies_no_weight_and_releases_the_engine(exported, monkeypatch):
    session, growths = exported.finish(), []
    weights = weight_bytes(session.bundle)
    assert session.parity(**PROMPT)
    monkeypatch.setattr(engine, "_MAX_PREPACKED_BYTES", weights - 1)
    released, _ = measure_growth(lambda: session.parity(**PROMPT))
    create = engine.Runner
    monkeypatch.setattr(
        engine, "Runner", lambda *given: growths.append(measure_growth(lambda: create(*given))) or growths[-1][1]
    )
    assert session.parity(**PROMPT)
    session.generate(**PROMPT)
    (in_parity, _), (in_generate, _) = growths
    assert in_parity < 0.2 * weights and in_generate > 0.8 * weights and released < -0.8 * weights


def test_a_full_disk_refuses_a_step_and_an_export_and_loses_nothing(exported, checkpoint, monkeypatch):
    session = exported.finish()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "collect", lambda: 0)
        patch.setattr(mapped_arrays, "free_disk", lambda folder: 1000)
        with pytest.raises(nb.Error, match=r"of disk space in .* 1.0 kB is free.* set TMPDIR"):
            session.apply(S.quantize_weights())
        with pytest.raises(nb.Error, match=r"with the later steps .* of disk space in"):
            nb.export(checkpoint)
    assert not session.history and session.apply(S.quantize_weights()).matched


def test_the_estimate_covers_the_later_steps_and_they_check_again(exported, checkpoint, monkeypatch):
    session, needs = exported.finish(), exported.stages["load"].result.estimate
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(memory, "LITTLE", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: int(needs.memory / 2))
    with pytest.raises(nb.Error, match=r"parity, quantize and save.* fits here with up to about \d+ million"):
        nb.export(checkpoint)
    monkeypatch.setattr(memory, "free_memory", lambda: needs.weights // 2)
    with pytest.raises(nb.Error, match=r"Loading the decoder into ONNX Runtime needs about .* quantize the model"):
        session.generate(**PROMPT)
    monkeypatch.setattr(estimate.JobEstimate, "memory", 0)
    with pytest.warns(LargeModelWarning, match="quantize it before you call generate"):
        nb.stepwise(checkpoint).next()
