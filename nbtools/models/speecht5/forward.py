"""One step and one forward pass of SpeechT5's graphs. This module does not import torch."""

from __future__ import annotations

import sys

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.data.inputs import Arrays
from nbtools.runtime.audio import get_audio_spec, run_checked_step
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine

POSTNET, VOCODER = "postnet", "vocoder"


def draw_prenet_mask(bundle: Bundle, length: int) -> np.ndarray:
    """Draw the prenet's dropout mask. If torch is loaded it is PyTorch's own draw, so `torch.manual_seed` applies."""
    layers, _, units = bundle.forward_spec.inputs["prenet_mask"].shape
    keep_rate = get_audio_spec(bundle).keep_rate
    if (torch := sys.modules.get("torch")) is None:
        return np.random.default_rng().binomial(1, keep_rate, (int(layers), length, int(units))).astype(np.int64)
    draws = [torch.bernoulli(torch.empty(length, units), p=keep_rate).numpy() for _ in range(int(layers))]
    return np.stack(draws).astype(np.int64)


def decode_frames(decoder: Decoder, frames: np.ndarray, speakers: np.ndarray, prenet_mask: np.ndarray) -> Arrays:
    """Feed `frames` at the decoder's next positions. `prenet_mask` covers the earlier positions too."""
    start, end = decoder.length, decoder.length + frames.shape[1]
    inputs = {
        "decoder_input_values": frames,
        "speaker_embeddings": speakers,
        "prenet_mask": prenet_mask[:, start:end],
        "decoder_position_ids": np.arange(start, end),
    }
    return decoder.step_by_name(inputs, (len(frames), end - start))


def run_postnet(engine: Engine, frames: np.ndarray) -> np.ndarray:
    """Refine the decoder's frames into the spectrogram."""
    return engine.run(POSTNET, frames=frames)["spectrogram"]


def run_vocoder(engine: Engine, spectrogram: np.ndarray) -> np.ndarray | None:
    """Turn a spectrogram into a waveform. Returns `None` for a model that was exported without a vocoder."""
    return engine.run(VOCODER, spectrogram=spectrogram)["waveform"] if VOCODER in engine.bundle else None


def run_decoder_and_postnet(engine: Engine, decoder: Decoder, arrays: Arrays) -> Arrays:
    """Compute what the PyTorch model's `forward` does after its encoder."""
    rows, length, _ = arrays["decoder_input_values"].shape
    inputs = {
        "decoder_input_values": arrays["decoder_input_values"],
        "speaker_embeddings": arrays["speaker_embeddings"],
        "prenet_mask": arrays["prenet_mask"] if "prenet_mask" in arrays else draw_prenet_mask(engine.bundle, length),
        # The PyTorch model's forward counts from 0, whatever its cache holds.
        "decoder_position_ids": np.arange(length),
    }
    outputs = run_checked_step(engine, decoder, inputs, (rows, length), arrays.get("decoder_attention_mask"))
    return {**engine.run(POSTNET, frames=outputs["frames"]), **outputs}
