"""What the two sides read: in a recording, or in a picture of a word."""

from __future__ import annotations

import itertools
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import kl_divergence
from nbtools.data.processors import extractor_in
from nbtools.data.samples import render_text, sentences
from nbtools.data.text import is_several
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.general import GeneralCase
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import Exhibit

SCENE_TEXT_HEADS = ("char_logits", "bpe_logits", "wp_logits")
_CHARACTERS = ("", "\n", *string.digits, *string.ascii_lowercase)


@dataclass(frozen=True, eq=False, kw_only=True)
class Transcripts(Exhibit):
    expected: list[str]
    actual: list[str]
    sources: list[np.ndarray]
    """What was read: for each row its samples, or its pixels as (channels, height, width)."""
    sampling_rate: int | None = None
    inputs: Sequence[str] = ()


def _transcripts(kl: np.ndarray, expected: list[str], actual: list[str], **shown: Any) -> Transcripts:
    same = sum(theirs == ours for theirs, ours in zip(expected, actual, strict=True))
    summary = f"The transcript is the same for {same} of {format_count(len(expected), 'input')}."
    return Transcripts(summary=summary, harm=float(kl.mean()), expected=expected, actual=actual, **shown)


class WaveformCase(GeneralCase):
    """Logits for each frame of a CTC model are read as text, and any other head as labels or embeddings."""

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """A checkpoint that was trained without a mask hears padding, so the user's recordings then run one by one."""
        extractor = extractor_in(self.configs.processor)
        has_tensors = bool(given.keys() & self.spec.inputs.keys())
        if is_several(inputs) and not has_tensors and not getattr(extractor, "return_attention_mask", True):
            return [self.prepared([each], dict(given)) for each in inputs]
        return super().passes(inputs, given)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        if self.task != "automatic-speech-recognition":
            return super().exhibit(expected, actual)
        waves = [wave for arrays in self.feeds for wave in _without_padding(arrays)]
        longest = max(arrays["input_values"].shape[1] for arrays in self.feeds)
        frames = [max(1, len(wave) * expected["logits"].shape[1] // longest) for wave in waves]
        theirs, ours = ([row[:n] for row, n in zip(each["logits"], frames, strict=True)] for each in (expected, actual))
        return _transcripts(
            kl_divergence(np.concatenate(theirs), np.concatenate(ours)),
            list(map(self._read, theirs)),
            list(map(self._read, ours)),
            sources=waves,
            inputs=name_inputs(self, len(theirs)),
            sampling_rate=getattr(extractor_in(self.configs.processor), "sampling_rate", None),
        )

    def _read(self, logits: np.ndarray) -> str:
        best = logits.argmax(axis=-1).tolist()
        if self.configs.tokenizer is None:
            return " ".join(str(token) for token, _ in itertools.groupby(best))
        return str(self.configs.tokenizer.decode(best))


def _without_padding(arrays: Arrays) -> list[np.ndarray]:
    waves = arrays["input_values"]
    lengths = arrays.get("attention_mask", np.ones(waves.shape, int)).sum(axis=1)
    return [wave[:length] for wave, length in zip(waves, lengths, strict=True)]


class SceneTextCase(ForwardCase):
    def pictures(self) -> list[Any]:
        return [render_text(sentence.split()[1]) for sentence in sentences(self.variant)]

    def call(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        return named_logits(self.model, **tensors)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        kl = np.stack([kl_divergence(expected[head], actual[head]) for head in SCENE_TEXT_HEADS])
        pixels = list(self.feeds[0]["pixel_values"])
        inputs = name_inputs(self, len(pixels))
        return _transcripts(kl, self._read(expected), self._read(actual), sources=pixels, inputs=inputs)

    def _read(self, outputs: Arrays) -> list[str]:
        """The processor takes the surest of the three heads. Without it, the characters speak alone."""
        if hasattr(self.configs.processor, "char_decode"):
            logits = [torch.tensor(outputs[head]) for head in SCENE_TEXT_HEADS]
            return list(self.configs.processor.batch_decode(logits)["generated_text"])
        best = outputs["char_logits"].argmax(axis=-1)[:, 1:].tolist()
        if outputs["char_logits"].shape[-1] != len(_CHARACTERS):
            return [" ".join(map(str, row)) for row in best]
        return ["".join(_CHARACTERS[index] for index in row).partition("\n")[0] for row in best]


def named_logits(model: Any, /, **inputs: Any) -> dict[str, Any]:
    return dict(zip(SCENE_TEXT_HEADS, model(**inputs, return_dict=True).logits, strict=True))
