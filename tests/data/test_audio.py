import numpy as np
import pytest
import soundfile
import transformers

import nbtools as nb
from nbtools.data.audio import load_recordings
from nbtools.data.processors import compute_audio_features
from tests.phone_files import recording

pytestmark = pytest.mark.quick


def tone(rate, loudness=0.5):
    return loudness * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def assert_is_the_tone(given, rate=None):
    (heard,) = load_recordings(given, rate, 16000)
    assert heard.dtype == np.float32
    np.testing.assert_allclose(heard[200:-200], tone(16000)[200:-200], atol=1e-2)


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        (tone(16000), None),
        (tone(16000).tolist(), None),
        (tone(16000)[None], None),
        (tone(44100), 44100),
        ({"array": tone(8000), "sampling_rate": 8000}, None),
        ({"raw": tone(48000), "sampling_rate": 48000}, 48000),
        (np.stack([tone(16000, 0.8), tone(16000, 0.2)], axis=1), None),
        ((tone(16000) * 32768).astype(np.int16), None),
        (np.rint(tone(16000) * 128 + 128).astype(np.uint8), None),
    ],
)
def test_any_rate_type_and_number_of_channels_gives_the_same_sound(given, rate):
    assert_is_the_tone(given, rate)


@pytest.mark.parametrize("name", ["é a.wav", "a.flac"])
def test_a_stereo_file_at_44_khz(name, tmp_path):
    soundfile.write(tmp_path / name, np.stack([tone(44100, 0.9), tone(44100, 0.1)], axis=1), 44100)
    assert_is_the_tone(tmp_path / name)


@pytest.mark.parametrize(
    ("given", "rate", "message"),
    [
        ([], None, "empty"),
        (np.zeros(0), None, "empty"),
        (np.zeros((2, 16000)), None, "stereo channels or a batch"),
        (np.full(9, np.nan), None, "NaN"),
        (tone(16000) * 32768, None, "between -1 and 1"),
        (tone(16000), 16, "in Hz"),
        ((tone(8000), 8000), None, "sampling_rate="),
        ({"array": tone(8000)}, None, "needs 'array' and 'sampling_rate'"),
        ({"array": tone(8000), "sampling_rate": 8000}, 16000, "is at 8000 Hz"),
        ("missing.wav", None, "No such file"),
        (__file__, None, "cannot be read as audio"),
    ],
)
def test_what_is_unclear_or_wrong_is_named(given, rate, message):
    with pytest.raises(nb.Error, match=message):
        load_recordings(given, rate, 16000)


@pytest.mark.parametrize(("kind", "seconds"), [("Whisper", 30), ("AST", 10)])
def test_a_recording_that_the_extractor_would_cut_is_refused(kind, seconds):
    extractor = getattr(transformers, f"{kind}FeatureExtractor")()
    assert compute_audio_features(np.zeros(16_000 * seconds, np.float32), None, extractor)
    with pytest.raises(nb.Error, match=f"hears only {seconds}"):
        compute_audio_features(np.zeros(16_000 * (seconds + 1), np.float32), None, extractor)


@pytest.mark.parametrize("name", ["memo.m4a", "memo.webm"])
def test_a_phones_or_a_browsers_recording_is_read(name, tmp_path):
    file = recording(tmp_path / name, 0.5 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 48_000))
    (samples,) = load_recordings(file, None, 16_000)
    assert len(samples) == pytest.approx(16_000, rel=0.03)
    assert np.abs(np.fft.rfft(samples[:16_000], 16_000)).argmax() == 440
    assert samples.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.05)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording(tmp_path / "private.m4a", np.zeros(4800))
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile private.m4a\n")
    with pytest.raises(nb.Error, match="no known audio format"):
        load_recordings("list.m4a", None, 16_000)
