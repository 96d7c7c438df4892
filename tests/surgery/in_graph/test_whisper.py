"""What Whisper's own `generate` does around the search, the saved file does too."""

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools.surgery import generation_loop, generation_op
from tests.models import exported, source_for
from tests.surgery.in_graph.configured import run_snippet, with_config
from tests.surgery.in_graph.loop.files import File, in_one_window

# The tiny model takes everything for token 258, which here is not English.
LANGUAGES = {"<|de|>": 258, "<|en|>": 259, "<|zh|>": 260}
FIRST_TIMESTAMP = 266


@pytest.mark.parametrize("variant", [{}, {"weights": "separate"}, {"vocab_mask": True, "task": "translate"}], ids=str)
def test_the_operators_file_detects_the_language(variant, tmp_path, monkeypatch):
    model, session = with_config("whisper", lang_to_id=LANGUAGES)
    session.apply(generation_op(**variant))
    inputs, task = source_for(model, 3), {"task": variant.get("task")}
    expected = model.generate(**inputs, **task, **in_one_window(model)).sequences
    assert not torch.equal(expected, model.generate(**inputs, **task, language="en", **in_one_window(model)).sequences)
    found = run_snippet(session, tmp_path, monkeypatch, input_features=inputs["input_features"].numpy())
    np.testing.assert_array_equal(found[:, 0], expected)
    result = session.generate(**inputs)
    assert result.language == ["de"] * 3
    np.testing.assert_array_equal(result.sequences, model.generate(**inputs, **task))


def test_a_file_for_one_language_does_not_pretend_to_detect():
    model, session = exported("whisper")
    session.apply(generation_op(language="zh"))
    assert session.generate(**source_for(model, 1)).language == ["zh"]
    with pytest.raises(nb.Error, match="detects none"):
        session.generate(**source_for(model, 1), language=None)


@pytest.mark.parametrize(
    "search",
    [{}, {"num_beams": 2, "num_return_sequences": 2}, {"temperature": 1.0, "top_k": 1, "num_return_sequences": 2}],
    ids=str,
)
def test_the_loop_decodes_the_audio_after_two_timestamps_again(search):
    model, session = exported("whisper")
    session.apply(generation_loop(**search))
    file, inputs, random = File(session), source_for(model, 4), np.random.default_rng(0)
    inputs["input_features"] *= torch.tensor([1, 3, 10, 30])[:, None, None]
    sampling = {"do_sample": True} if "temperature" in search else {}
    resumed = 0
    for _ in range(4):
        # Early timestamps are left out, since they make for many passes.
        allowed = [*random.choice(250, 8), *random.choice(range(FIRST_TIMESTAMP + 10, FIRST_TIMESTAMP + 51), 8), 256]
        settings = {"suppress_tokens": np.setdiff1d(range(317), allowed).tolist(), "max_new_tokens": 7}
        settings["repetition_penalty"] = 3.0
        expected = model.generate(**inputs, **search, **sampling, **settings)
        np.testing.assert_array_equal(file(**inputs, **settings)["sequences"], expected)
        np.testing.assert_array_equal(session.generate(**inputs, **settings).sequences, expected)
        resumed += expected.shape[1] > 7
    assert resumed


@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_long_audio_is_an_error_on_every_path(surgery, tmp_path, monkeypatch):
    model, session = exported("whisper")
    session.apply(surgery())
    features = source_for(model, 1)["input_features"].repeat(1, 1, 2)
    for call in session.generate, session.parity:
        for settings in {}, {"return_timestamps": None}, {"return_timestamps": False}:
            with pytest.raises(nb.Error, match="one window"):
                call(input_features=features, **settings)
    with pytest.raises(Exception, match="invalid dimensions"):
        run_snippet(session, tmp_path, monkeypatch, input_features=features.numpy(), source=features.numpy())


@pytest.mark.parametrize("surgery", [generation_op, generation_loop], ids=["op", "loop"])
def test_timestamps_in_the_config_are_refused_or_really_off(surgery):
    model, session = with_config("whisper", return_timestamps=True)
    with pytest.raises(nb.Error, match="return_timestamps"):
        session.apply(surgery())
    session.apply(surgery(return_timestamps=None))
    inputs = source_for(model, 2)
    expected = model.generate(**inputs, return_timestamps=False)
    np.testing.assert_array_equal(session.generate(**inputs).sequences, expected)
