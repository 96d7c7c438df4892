"""MusicGen on both sides, from one and the same seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.generation.result import Sound
from nbtools.models.musicgen.generation import compose, host_for, music_arguments
from nbtools.parity.forward.audio import MOST_FRAMES_PLAYED, AudioCase, spectral_error
from nbtools.parity.measurements import kl_divergence
from nbtools.runtime.engine import Engine
from nbtools.runtime.sound import CODEC, Steps, check_positions, encode, run_part

_USUAL_STEPS = 32


class MusicCase(AudioCase):
    _frames_played: int | None = None

    def prepare(self, inputs: Any, given: dict[str, Any]) -> Arrays:
        self._config = self.configs.model.decoder
        if not given.keys() & {"max_new_tokens", "max_length", "generation_config"}:
            given["max_new_tokens"] = min(_USUAL_STEPS, self._config.max_position_embeddings)
        self._arguments = music_arguments(self.spec, self.configs, inputs, given)
        # Before PyTorch starts, which would lengthen its position table where the graph cannot.
        asked = given.get("max_new_tokens") or (given.get("max_length") or 1) - 1
        check_positions(self.spec, asked, "Lower max_new_tokens.")
        ids = self._arguments["input_ids"]
        mask = self._arguments.get("attention_mask", torch.ones_like(ids))
        return {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}

    def reference_performs(self) -> Sound:
        return compose(self.model, self._arguments)

    def graph_performs(self, engine: Engine) -> Sound:
        return compose(host_for(engine, self.configs), self._arguments)

    def reference_follows(self, script: Sound) -> Arrays:
        text = {name: torch.tensor(array) for name, array in self.feeds[0].items()}
        tokens = torch.tensor(self._delayed(script))
        logits = self.model(**text, decoder_input_ids=tokens.flatten(0, 1), use_cache=False, return_dict=True).logits

        def decode(codes: np.ndarray) -> Any:
            return self.model.audio_encoder.decode(torch.tensor(codes[None]), [None])[0].numpy()

        return {"logits": logits.unflatten(0, tokens.shape[:2]).numpy(), "audio_values": self._played(script, decode)}

    def graph_follows(self, engine: Engine, script: Sound) -> Arrays:
        steps, tokens = Steps(engine, encode(engine, *self.feeds[0].values())[0]), self._delayed(script)
        pieces = (tokens[:, :, positions] for positions in self.split_into_passes(tokens.shape[2]))
        logits = [steps.step(codes.shape[2], input_codes=codes)["logits"] for codes in pieces]
        audio = self._played(script, lambda codes: run_part(engine, CODEC, audio_codes=codes)["audio_values"])
        return {"logits": np.concatenate(logits, axis=2), "audio_values": audio}

    def draw_script(self, steps: int, random: np.random.Generator, token: int | None) -> Sound:
        shape = len(self.feeds[0]["input_ids"]), self._config.num_codebooks, steps
        is_aimed = token is not None and token < self._config.vocab_size
        codes = np.full(shape, token) if is_aimed else random.integers(0, self._config.vocab_size, shape)
        self._frames_played = MOST_FRAMES_PLAYED
        return Sound(sequences=codes, audio=None, sampling_rate=None, audio_lengths=None)

    def told(self, expected: Sound, actual: Sound) -> str:
        frames = expected.sequences.shape[2]
        if actual.sequences.shape != expected.sequences.shape:
            return f"By itself the graph makes {actual.sequences.shape[2]} frames, and PyTorch {frames}."
        differs = (actual.sequences != expected.sequences).any(axis=(0, 1))
        if differs.any():
            return f"From one seed, the two pieces part at frame {differs.argmax() + 1} of {frames}."
        return f"From one seed, both choose the same codes for {format_count(frames, 'frame')}."

    def harm(self, expected: Arrays, actual: Arrays) -> tuple[str, float]:
        """The first term sees the encoder and the decoder, and the second the codec."""
        kl = float(kl_divergence(expected["logits"], actual["logits"]).mean())
        return "KL plus spectral error", kl + spectral_error(expected["audio_values"], actual["audio_values"])

    def _delayed(self, script: Sound) -> np.ndarray:
        """The codes as the decoder reads them: behind a start token, and each codebook a step later than the last."""
        codes, channels = script.sequences, self._config.audio_channels
        tokens = np.full(codes.shape, self._config.vocab_size)
        for codebook in range(codes.shape[1]):
            late = tokens[:, codebook, 1 + codebook // channels :]
            late[:] = codes[:, codebook, : late.shape[1]]
        return tokens

    def _played(self, script: Sound, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        channels, codes = self._config.audio_channels, script.sequences[:, :, : self._frames_played]
        return np.concatenate([decode(codes[:, first::channels]) for first in range(channels)], axis=1)
