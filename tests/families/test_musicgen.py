from functools import cache

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.models.musicgen import encodec
from nbtools.patching import apply_patches
from tests.models import altered, assert_close, exported
from tests.sounds import from_one_seed, text


@cache
def stereo():
    """As users build them, with no processor and no settings for generation. It needs no projection of the text."""
    model = nb.tiny("musicgen", audio_channels=2, num_hidden_layers=1, hidden_size=24, max_position_embeddings=40)
    del model.nbtools_processor
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    return model, nb.export(model)


def both(channels):
    return exported("musicgen") if channels == 1 else stereo()


def codes(rows, length):
    return torch.randint(64, (rows, length), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("rows", "source", "length"), [(1, 1, 1), (3, 30, 17), (5, 2, 2)])
def test_a_pass_is_pytorchs_whole_and_through_the_cache(channels, rows, source, length):
    model, session = both(channels)
    inputs, ids = text(rows, source), codes(rows * 4 * channels, length + 3)
    with torch.no_grad():
        expected = model(**inputs, decoder_input_ids=ids)
    first = session.run(**inputs, decoder_input_ids=ids[:, :length], use_cache=True)
    second = session.run(**inputs, decoder_input_ids=ids[:, length:], cache=first["cache"])
    assert_close(np.concatenate([first["logits"], second["logits"]], axis=1), expected.logits.numpy())
    assert_close(first["encoder_last_hidden_state"], expected.encoder_last_hidden_state.numpy())


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": False, "guidance_scale": 1.0, "max_new_tokens": 12},
        {"do_sample": False, "guidance_scale": 3.0, "max_length": 15, "repetition_penalty": 1.5},
        {"do_sample": True, "guidance_scale": 5.0, "max_new_tokens": 40, "top_k": 20, "temperature": 1.3},
        {"do_sample": True, "guidance_scale": None, "max_new_tokens": 9, "use_cache": False},
        {"max_new_tokens": 1},
        {"max_new_tokens": 6},
    ],
    ids=str,
)
def test_composes_as_transformers_does_under_one_seed(channels, settings):
    model, session = both(channels)
    for rows in (1, 3):
        inputs = {**text(rows), **settings}
        expected, music = from_one_seed(lambda: model.generate(**inputs), lambda: session.generate(**inputs))  # noqa: B023
        assert_close(music.audio, expected.numpy())
        assert (music.audio.shape[:2], music.sampling_rate) == ((rows, channels), 8000)


def test_the_sequences_are_the_codes_of_the_audio_and_can_be_continued():
    model, session = stereo()
    settings = {**text(2), "do_sample": True, "guidance_scale": 2.0, "max_new_tokens": 10}
    start = session.generate(**settings)
    prompt = torch.tensor(start.sequences)
    with torch.no_grad():
        right = model.audio_encoder.decode(prompt[None, :, 1::2], [None]).audio_values
    assert_close(start.audio[:, 1:], right.numpy())
    settings["decoder_input_ids"] = prompt.flatten(0, 1)
    expected, music = from_one_seed(lambda: model.generate(**settings), lambda: session.generate(**settings))
    assert_close(music.audio, expected.numpy())
    assert np.array_equal(music.sequences[..., : prompt.shape[2]], prompt)


def test_guidance_changes_the_scores_and_leaves_the_callers_processors_alone():
    _, session = exported("musicgen")
    own = transformers.LogitsProcessorList([transformers.SuppressTokensLogitsProcessor([5])])
    settings = {"do_sample": False, "max_new_tokens": 2, "output_scores": True, "logits_processor": own}
    plain, guided = (session.generate("drums", **settings, guidance_scale=scale).scores[0] for scale in (1, 3))
    assert len(own) == 1
    assert np.isneginf(plain[:, 5]).all()
    assert np.abs(plain[:, 6:] - guided[:, 6:]).max() > 0.1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_new_tokens": 257}, "257 positions, and the decoder's position table holds 256"),
        ({"max_new_tokens": 10**12}, "position table holds 256"),
        ({"num_beams": 2}, "num_beams is not supported"),
        ({"num_return_sequences": 2}, "num_return_sequences is not supported"),
        ({"input_values": np.ones((1, 1, 800))}, "input_values is not supported"),
        ({"streamer": object()}, "streamer is not supported"),
        ({"output_attentions": True}, "output_attentions is not supported"),
        ({"guidance_scale": 0.5}, "guidance_scale must be"),
        ({"guidance": 3}, "Did you mean 'guidance_scale'"),
        ({"decoder_input_ids": np.ones((3, 2), int)}, "decoder_input_ids has 3 rows. It needs 4"),
        ({"decoder_input_ids": np.full((4, 2), 65)}, "decoder_input_ids holds 65"),
    ],
)
def test_refuses_by_name(given, message):
    _, session = exported("musicgen")
    for call in (session.generate, session.parity):
        with pytest.raises(nb.Error, match=message):
            call("drums", **given)


@pytest.mark.parametrize(
    "path",
    [
        "text_encoder.encoder.block.0.layer.1.DenseReluDense.wo",
        "decoder.model.decoder.layers.2.encoder_attn.v_proj",
        "decoder.model.decoder.layer_norm",
        "decoder.lm_heads.3",
    ],
)
def test_parity_sees_and_locates_a_fault(path):
    model, session = exported("musicgen")
    parity = session.parity(reference=altered(model, f"{path}.weight", lambda weight: weight * 1.05), max_new_tokens=8)
    assert parity.finding == "broken"
    assert parity.locate().module == path


def test_parity_sees_a_fault_in_the_codec_also_when_it_has_a_budget():
    model, session = exported("musicgen")
    other = altered(model, "audio_encoder.decoder.layers.1.lstm.weight_ih_l1", lambda weight: weight.flip(0) * 9)
    assert "audio_values is off" in session.parity(reference=other, max_new_tokens=8).verdict
    assert session.parity(reference=other, max_new_tokens=8, max_kl=0.05).finding == "damaged"


def test_parity_in_stereo_with_no_tokenizer():
    assert "both choose the same codes for 29 frames" in stereo()[1].parity().verdict


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_the_patched_padding_is_encodecs_own_at_every_length(causal, mode):
    sizes = {"hidden_size": 4, "num_filters": 2, "upsampling_ratios": [3], "num_residual_layers": 3}
    decoder = transformers.EncodecModel(
        transformers.EncodecConfig(**sizes, use_causal_conv=causal, pad_mode=mode)
    ).decoder
    for length in range(1, 10):
        states = torch.randn(2, 4, length)
        with apply_patches(encodec.patches(None)):
            actual = decoder(states)
        assert torch.equal(actual, decoder(states))


def test_parity_sees_a_fault_in_the_head_of_one_codebook():
    model, session = exported("musicgen")
    other = altered(model, "decoder.lm_heads.3.weight", lambda weight: weight * 1.05)
    assert "logits is off" in session.parity(reference=other, max_new_tokens=8).verdict
