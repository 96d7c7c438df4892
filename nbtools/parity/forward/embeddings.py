"""Compare embedding models by the similarities that they give their inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import cosine_distance, normalize_rows
from nbtools.data.processors import find_image_processor
from nbtools.data.sentence_processor import PROMPT_LENGTH, SentenceProcessor
from nbtools.data.text import is_text
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.measurements import COSINE, Exhibit
from nbtools.patching import Patch, apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

EMBEDDING = "sentence_embedding"
_ENCODE_CACHES = ("_prompt_length_mapping", "_chat_template_suffix_cache")


@dataclass(frozen=True, eq=False, kw_only=True)
class Similarities(Exhibit):
    """A matrix of similarities between the inputs in `rows` and those in `columns`, on each side."""

    title: str
    rows: list[str]
    columns: list[str]
    expected: np.ndarray
    actual: np.ndarray


def compare_similarities(expected: Arrays, actual: Arrays, name: str, labels: Sequence[str] = ()) -> Similarities:
    """Build the cosine matrix of the output `name`. The error is that of the worst output."""
    distance, worst = max((cosine_distance(expected[each], actual[each]), each) for each in expected)
    theirs, ours = normalize_rows(expected[name]), normalize_rows(actual[name])
    rows = list(labels) if len(labels) == len(theirs) else [f"input {row}" for row in range(len(theirs))]
    cosine = f"{1 - distance:.6f}"
    return Similarities(
        summary=f"Over {format_count(len(rows), 'input')}, the mean cosine with PyTorch is {cosine} ({worst}).",
        harm=distance,
        measure=COSINE,
        title=f"cosine between the inputs, by their {name}",
        rows=rows,
        columns=rows,
        expected=theirs @ theirs.T,
        actual=ours @ ours.T,
    )


def decode_texts(arrays: Arrays, tokenizer: PreTrainedTokenizerBase | None) -> list[str]:
    """Decode each row of token ids, or list the ids if there is no tokenizer."""
    rows = arrays["input_ids"]
    return tokenizer.batch_decode(rows, skip_special_tokens=True) if tokenizer else list(map(str, rows.tolist()))


class SentenceCase(ForwardCase):
    """The test case of a sentence-transformers model. Texts are compared with its `encode`, tensors with `forward`."""

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Build one pass for the texts and one for the images, since a model that embeds both takes them in turn."""
        has_texts = inputs is not None or not given.keys() & self.spec.inputs.keys()
        self._prompt = {name: given.pop(name) for name in ("prompt", "prompt_name") if name in given and has_texts}
        self._texts: list[str] = []
        self._text_ids = np.zeros(0)
        self._order: list[int] = []
        if isinstance(inputs, list | tuple) and find_image_processor(self.configs.processor):
            groups = [[each for each in inputs if isinstance(each, str) == is_text] for is_text in (True, False)]
            # The texts run first, and this restores the user's order.
            self._order = np.argsort(np.argsort([not isinstance(each, str) for each in inputs], stable=True)).tolist()
            return [self.preprocess(group, given) for group in groups if group] or super().passes(inputs, given)
        (whole,) = super().passes(inputs, given)
        kinds = [
            {name: whole[name] for name in whole if (name == "pixel_values") == is_image} for is_image in (False, True)
        ]
        return [kind for kind in kinds if kind.keys() & self.spec.inputs.keys()]

    def preprocess(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        prepared = super().preprocess(inputs, given)
        processor = self.configs.processor
        texts = [inputs] if isinstance(inputs, str) else list(inputs) if is_text(inputs) else []
        if not (texts and all(isinstance(each, str) for each in texts) and isinstance(processor, SentenceProcessor)):
            if self._prompt and texts:
                raise Error("This export has no saved prompts for such inputs. Put the prompt before each text.")
            return prepared
        prompt = processor.resolve_prompt(self._prompt.get("prompt"), self._prompt.get("prompt_name"))
        tokens = processor(texts, prompt=prompt, return_tensors="np")
        if not given.keys() & self.spec.inputs.keys():
            self._texts = [str(each) for each in texts]
            self._text_ids = tokens["input_ids"]
        return {**{name: np.asarray(each) for name, each in tokens.items() if name in self.spec.inputs}, **given}

    def call_model(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        return embed(self.model, **tensors)

    def both(self, engine: Engine) -> tuple[Arrays, Arrays]:
        expected, actual = super().both(engine)
        if EMBEDDING in expected and self._holds_given_texts(self.feeds[0]):
            with explain_errors("The reference cannot encode the texts", "Pass the model that this graph came from."):
                encoded = encode(self.model, self._texts, **self._prompt)
            images = expected[EMBEDDING][len(encoded) :]
            expected = {**expected, EMBEDDING: np.concatenate([encoded, images]) if len(images) else encoded}
        return expected, actual

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        labels = [label for arrays in self.feeds for label in self._label_rows(arrays)]
        name = EMBEDDING if EMBEDDING in expected else next(iter(expected))
        order = self._order if len(self._order) == len(labels) else list(range(len(labels)))
        return compare_similarities(
            {name: expected[name][order]}, {name: actual[name][order]}, name, [labels[at] for at in order]
        )

    def _holds_given_texts(self, arrays: Arrays) -> bool:
        """Tell whether `arrays` still hold the user's texts, neither cropped nor replaced by other tensors."""
        return bool(self._texts) and np.array_equal(arrays.get("input_ids", ()), self._text_ids)

    def _label_rows(self, arrays: Arrays) -> list[str]:
        if "input_ids" in arrays:
            return self._texts if self._holds_given_texts(arrays) else decode_texts(arrays, self.configs.tokenizer)
        return [f"image {row}" for row in range(len(arrays["pixel_values"]))]


def embed(model: torch.nn.Module, /, **features: Any) -> Mapping[str, Any]:
    """Compute from tokens or pixels what `encode` would."""
    if PROMPT_LENGTH in features:
        features[PROMPT_LENGTH] = features[PROMPT_LENGTH].reshape(1)
    outputs = dict(model({**features, "modality": "image" if "pixel_values" in features else "text"}))
    if model.truncate_dim is not None and EMBEDDING in outputs:
        outputs[EMBEDDING] = outputs[EMBEDDING][..., : model.truncate_dim]
    return outputs


def encode(
    model: torch.nn.Module, texts: list[str], prompt: str | None = None, prompt_name: str | None = None
) -> np.ndarray:
    """Call `model.encode` without changing the model: it would fill its caches and leave it in eval mode."""
    caches = [name for name in _ENCODE_CACHES if hasattr(model[0], name)]
    fresh = [Patch((model[0], name), {}, "The model is to be left as it was found.") for name in caches]
    # `inference_mode` has the effect of `eval`, and undoes it afterwards.
    no_eval = Patch((model, "eval"), lambda self: self, "The model is to be left as it was found.")
    with apply_patches([*inference_mode(model), *fresh, no_eval]):
        return np.asarray(model.encode(texts, prompt=prompt, prompt_name=prompt_name, show_progress_bar=False))
