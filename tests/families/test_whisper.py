import copy
from io import BytesIO

import numpy as np
import pytest
import soundfile
import soxr
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.generation import adapter
from nbtools.models.whisper.generator import WhisperAdapter
from tests.checkpoints import real_export
from tests.models import exported, fingerprint
from tests.speech import spoken

ENGLISH = "The weather is very nice today. We are going to the park to play with the children. "
GERMAN = "Guten Morgen. Das Haus ist wunderbar, und das Wetter ist heute sehr schön."


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, round(16000 * seconds)).astype(np.float32)


def features(session, audio):
    extractor = session.processor.feature_extractor
    padding = "longest" if max(map(len, audio)) > extractor.n_samples else "max_length"
    return extractor(
        audio, sampling_rate=16000, truncation=False, padding=padding, return_attention_mask=True, return_tensors="pt"
    )


@pytest.mark.parametrize(
    ("seconds", "settings"),
    [
        (0.8, {}),
        (0.8, {"language": ["de", "en"], "task": "translate", "num_beams": 2}),
        (0.8, {"return_timestamps": True}),
        (0.8, {"prompt_ids": torch.tensor([263, 40, 41])}),
        (2.6, {}),
        (2.6, {"condition_on_prev_tokens": True, "num_beams": 2}),
        (2.6, {"temperature": (0.0, 0.5), "logprob_threshold": -2.0, "no_speech_threshold": 0.5}),
    ],
    ids=str,
)
def test_short_and_long_audio_give_the_tokens_of_transformers(seconds, settings):
    model, session = exported("whisper")
    audio = [noise(seconds), noise(seconds / 2, seed=1)]
    torch.manual_seed(0)
    expected = model.generate(**features(session, audio), **settings)
    torch.manual_seed(0)
    assert session.generate(audio, **settings).sequences.tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"layout": "merged"}, {"opset": 18}], ids=str)
@pytest.mark.parametrize("beams", [1, 2])
def test_token_timestamps_need_their_step_and_then_equal_transformers(options, beams):
    model, session = exported("whisper", **options)
    audio, settings = [noise(0.9), noise(0.6, seed=1)], {"return_token_timestamps": True, "num_beams": beams}
    with pytest.raises(nb.Error, match=r"S\.output_cross_attention\(\)"):
        session.generate(audio, **settings)
    session.apply(S.output_cross_attention())
    result = session.generate(audio, **settings)
    expected = copy.deepcopy(model).generate(**features(session, audio), **settings)
    assert result.sequences.tolist() == expected["sequences"].tolist()
    np.testing.assert_allclose(result.token_timestamps, expected["token_timestamps"], atol=1e-6)
    figure = result.plot(1)
    figure.savefig(BytesIO())
    assert figure.axes[1].lines[-1].get_xdata().tolist() == result.alignments[1].times.tolist()


def test_parity_sees_a_fault_in_what_carries_over_between_windows(monkeypatch):
    _, session = exported("whisper")
    arguments = {"inputs": [noise(2.6), noise(1.3, seed=1)], "condition_on_prev_tokens": True, "num_beams": 2}
    assert session.parity(**arguments).ok
    monkeypatch.delattr(WhisperAdapter, "prepare_inputs_for_generation")
    assert not session.parity(**arguments).ok


def test_parity_covers_every_window_and_leaves_the_model_alone():
    model, session = exported("whisper")
    session.apply(S.output_cross_attention())
    before = fingerprint(model)
    parity = session.parity(noise(2.5), return_token_timestamps=True)
    assert (parity.finding, len(parity.traces)) == ("rounding", 3)
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": "some words"}, "cannot be read as audio"),
        ({"inputs": noise(0.5), "language": "klingon"}, "klingon"),
        ({"inputs": noise(0.5), "max_new_tokens": 500}, "position table"),
        ({"input_features": np.zeros((1, 80, 100), np.float32)}, r"needs \(batch, 8, frames\)"),
        ({"input_features": np.zeros((0, 8, 100), np.float32)}, "batch of floats"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(nb.Error, match=message):
        exported("whisper")[1].generate(**arguments)


def test_a_result_without_timestamps_says_how_to_get_a_plot():
    with pytest.raises(nb.Error, match="return_token_timestamps=True"):
        exported("whisper")[1].generate(noise(0.5)).plot()


@pytest.fixture(scope="module")
def speak(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    return lambda text, voice: spoken(text, folder / f"{voice}-{len(text)}.wav", voice)


@pytest.fixture(scope="module")
def whisper_tiny():
    return real_export("openai/whisper-tiny")


def at_16_khz(file):
    samples, rate = soundfile.read(file, dtype="float32")
    return soxr.resample(samples, rate, 16000)


@pytest.mark.hub
class TestWhisperTiny:
    def test_detects_the_language_and_transcribes(self, whisper_tiny, speak):
        session, files = whisper_tiny.finish(), [speak(ENGLISH, "en-us"), speak(GERMAN, "de")]
        result = session.generate(files)
        assert result.language == ["en", "de"]
        assert "going to the park" in result.text[0]
        assert (
            result.sequences.tolist()
            == whisper_tiny.model.generate(**features(session, list(map(at_16_khz, files)))).tolist()
        )
        assert not set(result.sequences.ravel()) & set(whisper_tiny.model.generation_config.suppress_tokens)
        assert session.parity(files).finding == "rounding"

    def test_language_and_task_are_chosen_at_run_time(self, whisper_tiny, speak):
        session, file = whisper_tiny.finish(), speak(GERMAN, "de")
        german = session.generate(file, language="de", task="transcribe", return_dict_in_generate=True)
        assert german.sequences[0, :4].tolist() == [50258, 50261, 50359, 50363]
        settings = {"language": "de", "task": "translate", "max_new_tokens": 24}
        expected = whisper_tiny.model.generate(**features(session, [at_16_khz(file)]), **settings)
        assert session.generate(file, **settings).sequences.tolist() == expected.tolist()

    def test_audio_over_30_seconds_with_segment_and_token_timestamps(self, whisper_tiny, speak):
        session, file = whisper_tiny.finish(), speak(ENGLISH * 7, "en-us")
        session.apply(S.output_cross_attention())
        result = session.generate(file, return_token_timestamps=True)
        settings = {"return_timestamps": True, "return_token_timestamps": True, "return_segments": True}
        expected = copy.deepcopy(whisper_tiny.model).generate(**features(session, [at_16_khz(file)]), **settings)
        assert result.sequences.tolist() == expected["sequences"].tolist()
        assert [each.end for each in result.segments[0]] == [float(each["end"]) for each in expected["segments"][0]]
        assert result.segments[0][-1].end > 30
        np.testing.assert_allclose(result.token_timestamps, expected["token_timestamps"], atol=1e-6)


def test_detecting_the_language_takes_no_second_encoding(monkeypatch):
    sources, encode = [], adapter.encode
    monkeypatch.setattr(adapter, "encode", lambda engine, *given: sources.append(given) or encode(engine, *given))
    assert exported("whisper")[1].generate(noise(0.8), max_new_tokens=2).language
    assert len(sources) == 1
