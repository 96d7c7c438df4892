import copy
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.conversion.options import Options
from nbtools.models.speecht5.prenet import patch_dropout
from nbtools.models.speecht5.vocoder import attach_vocoder
from nbtools.patching import apply_patches
from tests.models import altered, assert_close, exported, fingerprint
from tests.sounds import from_one_seed, text

SHORT = {"minlenratio": 1.0, "maxlenratio": 1.0}


def voiced(rows, length=7):
    speakers = torch.randn(rows, 12, generator=torch.Generator().manual_seed(rows))
    return {**text(rows, length), "speaker_embeddings": speakers}


@pytest.mark.parametrize(("rows", "source", "length"), [(1, 1, 1), (3, 30, 17), (5, 2, 2)])
def test_a_pass_is_pytorchs_under_one_seed(rows, source, length):
    model, session = exported("speecht5")
    inputs = {**voiced(rows, source), "decoder_input_values": torch.randn(rows, length, 16)}
    expected, actual = from_one_seed(lambda: model(**inputs), lambda: session.run(**inputs))
    for name in ("spectrogram", "encoder_last_hidden_state"):
        assert_close(actual[name], expected[name].numpy())


def test_a_pass_goes_on_from_its_own_cache_or_from_pytorchs():
    model, session = exported("speecht5")
    first, second = ({**voiced(2), "decoder_input_values": torch.randn(2, n, 16)} for n in (5, 3))
    theirs, ours = from_one_seed(lambda: model(**first), lambda: session.run(**first, use_cache=True))
    *actual, expected = from_one_seed(
        lambda: session.run(**second, cache=ours["cache"]),
        lambda: session.run(**second, cache=theirs.cache),
        lambda: model(**second, cache=theirs.cache),
    )
    for each in actual:
        assert_close(each["spectrogram"], expected.spectrogram.numpy())


@pytest.mark.parametrize(
    "rule",
    [
        {"maxlenratio": 3.0},
        {"threshold": 0.0},
        {"threshold": 0.0, "minlenratio": 2.5},
        {"minlenratio": 3.0, "maxlenratio": 1.0},
        {"maxlenratio": 0.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, 3])
def test_speaks_as_transformers_does_under_one_seed(rows, rule):
    model, session = exported("speecht5")
    inputs = {**voiced(rows), **rule}
    audio, mels, speech = from_one_seed(
        lambda: model.generate_speech(**inputs, vocoder=model.vocoder),
        lambda: model.generate_speech(**inputs),
        lambda: session.generate(**inputs),
    )
    assert_close(speech.audio, audio.numpy())
    assert_close(speech.spectrogram, mels.numpy())
    assert speech.sampling_rate == 16000


def test_rows_stop_apart_and_padding_is_found_without_a_mask():
    model, session = exported("speecht5")
    inputs = {**voiced(5), "maxlenratio": 6.0, "return_output_lengths": True}
    del inputs["attention_mask"]
    seen = set()
    for threshold in (0.2, 0.22):
        (audio, lengths), speech = from_one_seed(
            lambda: model.generate_speech(**inputs, threshold=threshold, vocoder=model.vocoder),  # noqa: B023
            lambda: session.generate(**inputs, threshold=threshold),  # noqa: B023
        )
        assert speech.audio_lengths == lengths == [clip.shape[1] for clip in speech.clips]
        assert_close(speech.audio, audio.numpy())
        seen.add(len(set(lengths)))
    assert max(seen) > 2


def test_the_dropout_stays_on_unless_its_mask_is_given():
    model, session = exported("speecht5")
    inputs = {**voiced(2), **SHORT, "speaker_embeddings": torch.ones(1, 12)}
    assert np.abs(session.generate(**inputs).spectrogram - session.generate(**inputs).spectrogram).max() > 1e-3
    mask = torch.randint(2, (2, 3, 16))
    with apply_patches([patch_dropout(model, mask)]):
        expected = model.generate_speech(**inputs, vocoder=model.vocoder)
    assert_close(session.generate(**inputs, prenet_mask=mask).audio, expected.numpy())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"speaker_embeddings": None}, r"speaker_embeddings=: an x-vector of \(1, 12\)"),
        ({"speaker_embeddings": np.ones((1, 512))}, "speaker_embeddings has the shape"),
        ({"speaker_embeddings": np.ones((3, 12))}, "speaker_embeddings has a batch_size of 3"),
        ({"max_new_tokens": 4}, "Unknown SpeechT5 setting 'max_new_tokens'"),
        ({"output_cross_attentions": True}, "output_cross_attentions is not supported"),
        ({"vocoder": "mine"}, "vocoder is not supported.*nb.export"),
        ({"threshold": "high"}, "threshold must be a number"),
        ({"maxlenratio": float("inf")}, "maxlenratio must be"),
        ({"minlenratio": 1e6}, "position table holds 1000. Lower minlenratio"),
        ({"prenet_mask": np.ones((2, 1, 16), int)}, "prenet_mask covers 1 step"),
        ({"inputs": "long " * 30}, "the limit is 100"),
    ],
)
def test_refuses_by_name(given, message):
    with pytest.raises(nb.Error, match=message):
        exported("speecht5")[1].generate(**{"inputs": ["Hi", "Hello"], "speaker_embeddings": np.ones(12), **given})


@pytest.mark.parametrize(
    "path",
    [
        "speecht5.encoder.wrapped_encoder.layers.0.attention.v_proj",
        "speecht5.decoder.prenet.layers.0",
        "speecht5.decoder.wrapped_decoder.layers.2.self_attn.k_proj",
        "speech_decoder_postnet.prob_out",
        "speech_decoder_postnet.layers.1.conv",
        "vocoder.conv_pre",
    ],
)
def test_parity_sees_and_locates_a_fault_in_any_part(path):
    model, session = exported("speecht5")
    other = altered(attach_vocoder(model, model.vocoder, Options()), f"{path}.weight", lambda weight: weight * 1.05)
    parity = session.parity("Hello there", reference=other, **SHORT)
    assert parity.finding == "broken"
    assert parity.locate().module == path


def test_parity_says_when_the_reference_has_no_vocoder(tmp_path):
    model, session = exported("speecht5")
    copy.deepcopy(model).save_pretrained(tmp_path)
    without, whole = (session.parity("Hi", reference=tmp_path, **more) for more in ({}, {"vocoder": model.vocoder}))
    assert "the waveform was not compared: pass vocoder=" in without.verdict
    assert [[gap.name for gap in each.outputs][-1] for each in (without, whole)] == ["stop_logits", "waveform"]
    assert (without.finding, whole.ok) == ("incomplete", True)


@cache
def bare():
    """As users build them: no processor and no vocoder, another reduction factor, and deep enough to copy blocks."""
    config = copy.deepcopy(nb.tiny("speecht5", encoder_layers=3, decoder_layers=1, reduction_factor=3).config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.SpeechT5ForTextToSpeech(config).eval()


def test_without_a_vocoder_it_ends_at_the_spectrogram():
    model, before = bare(), fingerprint(bare())
    session, inputs = nb.export(model), {**voiced(2), **SHORT}
    expected, speech = from_one_seed(lambda: model.generate(**inputs), lambda: session.generate(**inputs))
    assert_close(speech.spectrogram, expected.numpy())
    assert (speech.audio, list(session.bundle)) == (None, ["encoder", "decoder", "postnet"])
    assert "vocoder=" in str(speech)
    assert session.parity().ok
    assert fingerprint(model) == before


def test_a_vocoder_comes_live_or_from_a_folder_and_has_to_fit(tmp_path):
    vocoder = nb.tiny("speecht5").vocoder
    vocoder.save_pretrained(tmp_path / "vocoder")
    bare().save_pretrained(tmp_path / "model")
    before = fingerprint(bare())
    for source in (vocoder, tmp_path / "vocoder", copy.deepcopy(vocoder).double()):
        export = nb.stepwise(bare(), vocoder=source)
        export.next(), export.next()
        assert [part.name for part in export.plan.parts][-1] == "vocoder"
        assert torch.equal(export.model.vocoder.conv_pre.weight, vocoder.conv_pre.weight)
    assert fingerprint(bare()) == before
    wrong = {
        "reads 8 mel bins, and the model makes 16": nb.tiny("speecht5", num_mel_bins=8).vocoder,
        "takes a SpeechT5HifiGan": bare(),
        "has no weights for": tmp_path / "model",
        "does not exist": tmp_path / "none",
    }
    for message, source in wrong.items():
        with pytest.raises(nb.Error, match=message):
            nb.export(bare(), vocoder=source)


def test_a_saved_model_runs_without_torch_and_still_drops_units(tmp_path):
    exported("speecht5")[1].save(tmp_path)
    script = """
import sys, numpy as np, nbtools as nb
s = nb.load(sys.argv[1])
inputs = dict(input_ids=[[5, 6]], decoder_input_values=np.ones((1, 9, 16)), speaker_embeddings=np.ones((1, 12)))
assert not np.array_equal(s.run(**inputs)["spectrogram"], s.run(**inputs)["spectrogram"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
