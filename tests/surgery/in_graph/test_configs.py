"""The model's own generation config is honoured by the saved file, or refused by name."""

from dataclasses import replace

import numpy as np
import pytest

import nbtools as nb
from nbtools.parity.text.in_graph import attribute_difference
from nbtools.surgery import generation_loop, generation_op
from tests.models import exported, prompts_for
from tests.surgery.in_graph.configured import run_snippet, with_config

BOTH = pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])


@BOTH
@pytest.mark.parametrize(
    "setting",
    [
        {"sequence_bias": [[[5], 9.0]]},
        {"cache_implementation": "quantized"},
        {"stop_strings": ["a"]},
        {"max_time": 1.0},
    ],
    ids=str,
)
def test_what_the_file_would_drop_is_refused_until_it_is_switched_off(surgery, setting):
    (name,), (model, session) = setting, with_config("gpt2", **setting)
    with pytest.raises(nb.Error, match=f"sets it; pass {name}=None"):
        session.apply(surgery())
    session.apply(surgery(**{name: None}))
    prompts = {**prompts_for(model, 2), "max_new_tokens": 4}
    np.testing.assert_array_equal(session.generate(**prompts).sequences, exported("gpt2")[0].generate(**prompts))


@BOTH
def test_a_static_cache_in_the_config_changes_nothing(surgery):
    model, session = with_config("gpt2", cache_implementation="static")
    session.apply(surgery())
    prompts = {**prompts_for(model, 2), "max_new_tokens": 4}
    np.testing.assert_array_equal(session.generate(**prompts).sequences, model.generate(**prompts))


@BOTH
@pytest.mark.parametrize(
    ("name", "length"),
    [("gpt2", {}), ("gpt2", {"max_length": 40}), ("t5", {"max_length": 40}), ("whisper", {"max_length": 448})],
    ids=str,
)
def test_the_snippet_generates_what_transformers_does(surgery, name, length, tmp_path, monkeypatch):
    model, session = with_config(name, **length)
    session.apply(surgery())
    inputs = prompts_for(model, 2)
    integers = np.int32 if surgery is generation_op else np.int64
    arrays = {key: each.numpy().astype("f4" if each.is_floating_point() else integers) for key, each in inputs.items()}
    found = run_snippet(session, tmp_path, monkeypatch, **arrays, source=arrays.get("input_features"))
    expected = model.generate(**inputs).numpy()
    assert expected.shape[1] > 21
    # The operator's file keeps Whisper's prompt.
    start = 3 if (surgery, name) == (generation_op, "whisper") else 0
    np.testing.assert_array_equal(found.reshape(2, -1)[:, start:], expected)


def test_parity_cites_only_the_differences_that_can_apply_to_the_call():
    _, session = exported("t5")
    session.apply(generation_op(temperature=0.5))
    differing = replace(session.parity(), finding="different search", verdict="The search differs.")

    def verdict(**settings):
        return attribute_difference(differing, session.bundle, settings).verdict

    assert "known difference" not in verdict()
    assert "temperature" not in verdict()
    assert "length_penalty" in verdict(num_beams=2)
    assert "log-probabilities" not in verdict(num_beams=2)
    assert "log-probabilities" in verdict(repetition_penalty=1.3)
