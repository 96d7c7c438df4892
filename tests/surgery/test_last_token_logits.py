"""Rows that end in padding: `run` gives the last real token's logits, and `generate` transformers' tokens."""

import numpy as np
import onnxruntime as ort
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.analysis.generation_nodes import find_last_token_gather
from tests.models import assert_close, batch, exported, logits_of, source_for

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 0], [0, 0, 1, 1, 1, 1]])
PROMPTS = {"input_ids": batch(4, 6)["input_ids"] * MASK, "attention_mask": MASK}
LAST_REAL = [5, 2, 4, 5]
LAST = S.last_token_logits()


def at_last_real_token(logits):
    return logits[range(4), LAST_REAL][:, None]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("gpt2", [LAST]),
        ("llama", ["optimize", LAST]),
        ("gpt2", [LAST, S.split_prefill()]),
        ("gpt2", [LAST, S.indirect_cache()]),
        ("gpt2", [LAST, S.static_cache(slots=8, max_length=16)]),
        ("llama", [S.static_cache(slots=8, max_length=16), LAST]),
        ("gpt2", [LAST, S.generation_loop(num_beams=2)]),
    ],
    ids=lambda each: each if isinstance(each, str) else "+".join(getattr(step, "name", step) for step in each),
)
def test_run_gives_the_last_real_token_and_generate_follows_transformers(name, steps):
    model, session = exported(name)
    for step in steps:
        session.optimize() if step == "optimize" else session.apply(step)
    assert_close(session.run(**PROMPTS)["logits"], at_last_real_token(logits_of(model, **PROMPTS)))
    others = [] if session.bundle.search else [{}, {"use_cache": False}]
    for settings in ({"num_beams": 2}, *others):
        arguments = {**PROMPTS, **settings, "max_new_tokens": 5}
        np.testing.assert_array_equal(session.generate(**arguments).sequences, model.generate(**arguments))


def test_the_optional_form_generates_as_transformers():
    model, session = exported("llama")
    session.optimize()
    arguments = {**PROMPTS, "max_new_tokens": 5}
    np.testing.assert_array_equal(session.generate(**arguments).sequences, model.generate(**arguments))


def test_the_saved_file_gives_the_last_real_token(tmp_path):
    model, session = exported("gpt2")
    session.apply(LAST)
    runtime = ort.InferenceSession(session.save(tmp_path) / "model.onnx")
    given = {**PROMPTS, "position_ids": torch.arange(6).expand(4, 6)}
    feeds = {
        each.name: given[each.name].numpy()
        if each.name in given
        else np.zeros((4, each.shape[1], 0, each.shape[3]), np.float32)
        for each in runtime.get_inputs()
    }
    assert_close(runtime.run(["logits"], feeds)[0], at_last_real_token(logits_of(model, **PROMPTS)))
    assert find_last_token_gather(nb.load(tmp_path).bundle["decoder"].graph)


@pytest.mark.parametrize("steps", [[LAST], [LAST, S.static_cache(slots=4, max_length=16)]], ids=["dynamic", "static"])
def test_an_encoder_decoder_gives_the_last_real_token_of_its_decoder(steps):
    model, session = exported("t5")
    for step in steps:
        session.apply(step)
    inputs = {**source_for(model, 4), **{f"decoder_{name}": tensor for name, tensor in PROMPTS.items()}}
    assert_close(session.run(**inputs)["logits"], at_last_real_token(logits_of(model, **inputs)))


def test_a_graph_without_a_cache_runs_such_rows_and_refuses_to_generate_from_them():
    model, session = exported("gpt2", layout="monolith")
    session.apply(LAST)
    assert_close(session.run(**PROMPTS)["logits"], at_last_real_token(logits_of(model, **PROMPTS)))
    with pytest.raises(nb.Error, match="Pad on the left"):
        session.generate(**PROMPTS, max_new_tokens=2)
