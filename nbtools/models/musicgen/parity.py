"""Parity for MusicGen: PyTorch and the graphs sample from the same seed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.generation.result import Sound
from nbtools.models.musicgen.forward import decode_codes, run_codec
from nbtools.models.musicgen.generation import MusicGenAdapter, build_arguments, generate_music
from nbtools.parity.forward.audio import MAX_DECODED_FRAMES, AudioCase, spectral_error
from nbtools.parity.measurements import kl_divergence
from nbtools.runtime.audio import check_positions
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine

_DEFAULT_STEPS = 32


class MusicCase(AudioCase):
    """Compares the logits of all codebooks, and the audio."""

    _max_decoded_frames: int | None = None

    def prepare(self, inputs: Any, given: dict[str, Any]) -> Arrays:
        self._config = self.configs.model.decoder
        if not given.keys() & {"max_new_tokens", "max_length", "generation_config"}:
            given["max_new_tokens"] = min(_DEFAULT_STEPS, self._config.max_position_embeddings)
        self._arguments = build_arguments(self.spec, self.configs, inputs, given)
        # Before PyTorch starts, which would lengthen its position table where the graph cannot.
        asked = given.get("max_new_tokens") or (given.get("max_length") or 1) - 1
        check_positions(self.spec, asked, "Lower max_new_tokens.")
        ids = self._arguments["input_ids"]
        mask = self._arguments.get("attention_mask", torch.ones_like(ids))
        return {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}

    def generate_with_reference(self) -> Sound:
        return generate_music(self.model, self._arguments)

    def generate_with_graphs(self, engine: Engine) -> Sound:
        return generate_music(MusicGenAdapter(engine, self.configs), self._arguments)

    def force_reference(self, target: Sound) -> Arrays:
        text = {name: torch.tensor(array) for name, array in self.feeds[0].items()}
        tokens = torch.tensor(self._apply_delay_pattern(target))
        logits = self.model(**text, decoder_input_ids=tokens.flatten(0, 1), use_cache=False, return_dict=True).logits

        def decode(codes: np.ndarray) -> Any:
            return self.model.audio_encoder.decode(torch.tensor(codes[None]), [None])[0].numpy()

        return {
            "logits": logits.unflatten(0, tokens.shape[:2]).numpy(),
            "audio_values": self._decode_audio(target, decode),
        }

    def force_graphs(self, engine: Engine, target: Sound) -> Arrays:
        decoder = Decoder(engine, encode(engine, *self.feeds[0].values()))
        tokens = self._apply_delay_pattern(target)
        pieces = (tokens[:, :, positions] for positions in self.split_into_passes(tokens.shape[2]))
        logits = [decode_codes(engine, decoder, codes)["logits"] for codes in pieces]
        audio = self._decode_audio(target, partial(run_codec, engine))
        return {"logits": np.concatenate(logits, axis=2), "audio_values": audio}

    def draw_target(self, steps: int, rng: np.random.Generator, token: int | None) -> Sound:
        shape = len(self.feeds[0]["input_ids"]), self._config.num_codebooks, steps
        is_targeted = token is not None and token < self._config.vocab_size
        codes = np.full(shape, token) if is_targeted else rng.integers(0, self._config.vocab_size, shape)
        self._max_decoded_frames = MAX_DECODED_FRAMES
        return Sound(sequences=codes, audio=None, sampling_rate=None, audio_lengths=None)

    def summarize(self, expected: Sound, actual: Sound) -> str:
        frames = expected.sequences.shape[2]
        if actual.sequences.shape != expected.sequences.shape:
            return f"By itself the graph makes {actual.sequences.shape[2]} frames, and PyTorch {frames}."
        differs = (actual.sequences != expected.sequences).any(axis=(0, 1))
        if differs.any():
            return f"From one seed, the two pieces diverge at frame {differs.argmax() + 1} of {frames}."
        return f"From one seed, both choose the same codes for {format_count(frames, 'frame')}."

    def measure_error(self, expected: Arrays, actual: Arrays) -> tuple[str, float]:
        """The KL divergence covers the encoder and the decoder, and the spectral error the codec."""
        kl = float(kl_divergence(expected["logits"], actual["logits"]).mean())
        return "KL plus spectral error", kl + spectral_error(expected["audio_values"], actual["audio_values"])

    def _apply_delay_pattern(self, target: Sound) -> np.ndarray:
        """Shift the codes as the decoder reads them: after a start token, each codebook a step later than the last."""
        codes, channels = target.sequences, self._config.audio_channels
        tokens = np.full(codes.shape, self._config.vocab_size)
        for codebook in range(codes.shape[1]):
            late = tokens[:, codebook, 1 + codebook // channels :]
            late[:] = codes[:, codebook, : late.shape[1]]
        return tokens

    def _decode_audio(self, target: Sound, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        channels, codes = self._config.audio_channels, target.sequences[:, :, : self._max_decoded_frames]
        return np.concatenate([decode(codes[:, first::channels]) for first in range(channels)], axis=1)
