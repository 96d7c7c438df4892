import numpy as np
import onnxruntime
import pytest

import nbtools as nb
from tests.models import assert_close, batch, exported, logits_of

pytestmark = pytest.mark.quick


def test_run_takes_tensors_arrays_and_lists_with_pytorchs_defaults():
    model, session = exported("gpt2")
    ids = batch(2, 4)["input_ids"]
    for given in (ids, ids.int().numpy(), ids.tolist()):
        result = session.run(input_ids=given)
        assert list(result) == ["logits"]
        assert_close(result["logits"], logits_of(model, input_ids=ids))


def test_given_positions_are_used():
    model, session = exported("gpt2")
    inputs = {**batch(2, 3), "position_ids": batch(1, 3)["input_ids"]}
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))


def test_a_returned_cache_can_be_fed_back():
    model, session = exported("llama")
    ids = batch(2, 6)["input_ids"]
    cache = session.run(input_ids=ids[:, :4], use_cache=True)["cache"]
    assert_close(session.run(input_ids=ids[:, 4:], cache=cache)["logits"], logits_of(model, input_ids=ids)[:, 4:])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "needs input_ids"),
        ({"input_id": [[3]]}, "Did you mean 'input_ids'"),
        ({"input_ids": [[3]], "labels": [[3]]}, "labels"),
        ({"input_ids": [[-1]]}, "outside the vocabulary"),
        ({"input_ids": np.zeros((0, 3), int)}, "empty"),
        ({"input_ids": [[3] * 257]}, "position table"),
        ({"input_ids": [[3]], "position_ids": [[256]]}, "position table"),
        ({"input_ids": [[3]], "position_ids": [[-1]]}, "start at 0"),
        ({"input_ids": [[3]], "attention_mask": [[2]]}, "only 1"),
        ({"input_ids": [[3]], "cache": 3}, "not a cache"),
        ({"input_ids": [[3]], "cache": [(np.zeros((1, 4, 2, 8)),) * 2]}, "3 pairs"),
    ],
)
def test_bad_input_is_refused(inputs, message):
    with pytest.raises(nb.Error, match=message):
        exported("gpt2")[1].run(**inputs)


def test_a_plain_file_runs_by_its_own_names():
    session = nb.load("tests/bundle/format_1/model.onnx")
    with pytest.raises(nb.Error, match="also needs attention_mask"):
        session.run(input_ids=[[3]])
    with pytest.raises(nb.Error, match="Load the saved folder"):
        session.generate("a")
    empty = {f"past_key_values.0.{entry}": np.zeros((1, 2, 0, 4)) for entry in ("key", "value")}
    result = session.run(input_ids=[[3]], attention_mask=[[1]], position_ids=[[0]], **empty)
    assert_close(result["logits"], nb.load("tests/bundle/format_1").run(input_ids=[[3]])["logits"])
    assert result["present.0.key"].shape == (1, 2, 1, 4)


def test_the_thread_count_reaches_onnx_runtime(monkeypatch):
    _, session = exported("gpt2")
    seen, create = [], onnxruntime.InferenceSession

    def noting(graph, options, **more):
        seen.append(options.intra_op_num_threads)
        return create(graph, options, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", noting)
    session.run(input_ids=[[3]])
    session.configure(threads=1)
    session.run(input_ids=[[3]])
    session.run(input_ids=[[4]])
    assert seen == [0, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda"}, "CUDAExecutionProvider"),
        ({"device": "tpu"}, "Unknown device"),
        ({"threads": 0}, "threads"),
        ({"thread": 1}, "'thread'"),
    ],
)
def test_a_placement_that_cannot_be_had_is_refused(settings, message, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(nb.Error, match=message):
        exported("gpt2")[1].configure(**settings)
