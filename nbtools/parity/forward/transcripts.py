"""Compare models that transcribe in one pass: CTC speech recognition, and scene text recognition."""

from __future__ import annotations

import itertools
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import kl_divergence
from nbtools.data.processors import find_feature_extractor
from nbtools.data.samples import render_text, sample_sentences
from nbtools.data.text import is_batch
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.general import GeneralCase
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import Exhibit

if TYPE_CHECKING:
    from PIL.Image import Image

SCENE_TEXT_HEADS = ("char_logits", "bpe_logits", "wp_logits")
_CHARACTERS = ("", "\n", *string.digits, *string.ascii_lowercase)


@dataclass(frozen=True, eq=False, kw_only=True)
class Transcripts(Exhibit):
    """The text that each side reads in each input."""

    expected: list[str]
    actual: list[str]
    sources: list[np.ndarray]
    """The input of each row: its audio samples, or its pixels as (channels, height, width)."""
    sampling_rate: int | None = None
    inputs: Sequence[str] = ()


def _compare_transcripts(kl: np.ndarray, expected: list[str], actual: list[str], **shown: Any) -> Transcripts:
    same = sum(theirs == ours for theirs, ours in zip(expected, actual, strict=True))
    summary = f"The transcript is the same for {same} of {format_count(len(expected), 'input')}."
    return Transcripts(summary=summary, harm=float(kl.mean()), expected=expected, actual=actual, **shown)


class WaveformCase(GeneralCase):
    """The test case of an audio model. CTC logits are decoded as text, and other heads give labels or embeddings."""

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Run recordings one by one if the checkpoint has no attention mask, since padding would change its result."""
        extractor = find_feature_extractor(self.configs.processor)
        has_tensors = bool(given.keys() & self.spec.inputs.keys())
        if is_batch(inputs) and not has_tensors and not getattr(extractor, "return_attention_mask", True):
            return [self.preprocess([each], dict(given)) for each in inputs]
        return super().passes(inputs, given)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        if self.task != "automatic-speech-recognition":
            return super().exhibit(expected, actual)
        waveforms = [waveform for arrays in self.feeds for waveform in _strip_padding(arrays)]
        longest = max(arrays["input_values"].shape[1] for arrays in self.feeds)
        frames = [max(1, len(waveform) * expected["logits"].shape[1] // longest) for waveform in waveforms]
        theirs, ours = ([row[:n] for row, n in zip(each["logits"], frames, strict=True)] for each in (expected, actual))
        return _compare_transcripts(
            kl_divergence(np.concatenate(theirs), np.concatenate(ours)),
            list(map(self._decode, theirs)),
            list(map(self._decode, ours)),
            sources=waveforms,
            inputs=name_inputs(self, len(theirs)),
            sampling_rate=getattr(find_feature_extractor(self.configs.processor), "sampling_rate", None),
        )

    def _decode(self, logits: np.ndarray) -> str:
        best = logits.argmax(axis=-1).tolist()
        if self.configs.tokenizer is None:
            return " ".join(str(token) for token, _ in itertools.groupby(best))
        return str(self.configs.tokenizer.decode(best))


def _strip_padding(arrays: Arrays) -> list[np.ndarray]:
    waveforms = arrays["input_values"]
    lengths = arrays.get("attention_mask", np.ones(waveforms.shape, int)).sum(axis=1)
    return [waveform[:length] for waveform, length in zip(waveforms, lengths, strict=True)]


class SceneTextCase(ForwardCase):
    """The test case of a model that reads a word in an image, with a character, a BPE and a WordPiece head."""

    def draw_sample_images(self) -> list[Image]:
        return [render_text(sentence.split()[1]) for sentence in sample_sentences(self.variant)]

    def call_model(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        return run_with_named_logits(self.model, **tensors)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        kl = np.stack([kl_divergence(expected[head], actual[head]) for head in SCENE_TEXT_HEADS])
        pixels = list(self.feeds[0]["pixel_values"])
        inputs = name_inputs(self, len(pixels))
        return _compare_transcripts(kl, self._decode(expected), self._decode(actual), sources=pixels, inputs=inputs)

    def _decode(self, outputs: Arrays) -> list[str]:
        """Decode by the most confident head, as the processor does. Without a processor, use the character head."""
        if hasattr(self.configs.processor, "char_decode"):
            logits = [torch.tensor(outputs[head]) for head in SCENE_TEXT_HEADS]
            return list(self.configs.processor.batch_decode(logits)["generated_text"])
        best = outputs["char_logits"].argmax(axis=-1)[:, 1:].tolist()
        if outputs["char_logits"].shape[-1] != len(_CHARACTERS):
            return [" ".join(map(str, row)) for row in best]
        return ["".join(_CHARACTERS[index] for index in row).partition("\n")[0] for row in best]


def run_with_named_logits(model: torch.nn.Module, /, **inputs: Any) -> dict[str, Any]:
    """Run a scene text model, and name the logits of its three heads."""
    return dict(zip(SCENE_TEXT_HEADS, model(**inputs, return_dict=True).logits, strict=True))
