"""Embeddings, by what they are for: how alike they find the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import cosine_distance, normalize_rows
from nbtools.data.processors import image_processor_in
from nbtools.data.sentence_processor import PROMPT_LENGTH, SentenceProcessor
from nbtools.data.text import is_text
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.measurements import COSINE, Exhibit
from nbtools.patching import Patch, apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine

EMBEDDING = "sentence_embedding"
_MEMOS = ("_prompt_length_mapping", "_chat_template_suffix_cache")


@dataclass(frozen=True, eq=False, kw_only=True)
class Similarities(Exhibit):
    title: str
    rows: list[str]
    columns: list[str]
    expected: np.ndarray
    actual: np.ndarray


def similarities(expected: Arrays, actual: Arrays, name: str, labels: Sequence[str] = ()) -> Similarities:
    """Shows the output `name`, and measures the worst of all."""
    harm, worst = max((cosine_distance(expected[each], actual[each]), each) for each in expected)
    theirs, ours = normalize_rows(expected[name]), normalize_rows(actual[name])
    rows = list(labels) if len(labels) == len(theirs) else [f"input {row}" for row in range(len(theirs))]
    return Similarities(
        summary=f"Over {format_count(len(rows), 'input')}, the mean cosine with PyTorch is {1 - harm:.6f} ({worst}).",
        harm=harm,
        measure=COSINE,
        title=f"cosine between the inputs, by their {name}",
        rows=rows,
        columns=rows,
        expected=theirs @ theirs.T,
        actual=ours @ ours.T,
    )


def texts_in(arrays: Arrays, tokenizer: Any) -> list[str]:
    rows = arrays["input_ids"]
    return tokenizer.batch_decode(rows, skip_special_tokens=True) if tokenizer else list(map(str, rows.tolist()))


class SentenceCase(ForwardCase):
    """Texts are compared with the model's `encode`, and tensors with its forward pass."""

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """A model that embeds both texts and images takes them in turn."""
        has_texts = inputs is not None or not given.keys() & self.spec.inputs.keys()
        self._prompt = {name: given.pop(name) for name in ("prompt", "prompt_name") if name in given and has_texts}
        self._texts, self._text_ids, self._order = list[str](), np.zeros(0), list[int]()
        if isinstance(inputs, list | tuple) and image_processor_in(self.configs.processor):
            groups = [[each for each in inputs if isinstance(each, str) == is_text] for is_text in (True, False)]
            self._order = np.argsort(np.argsort([not isinstance(each, str) for each in inputs], stable=True)).tolist()
            return [self.prepared(group, given) for group in groups if group] or super().passes(inputs, given)
        (whole,) = super().passes(inputs, given)
        kinds = [{name: whole[name] for name in whole if (name == "pixel_values") == is_it} for is_it in (False, True)]
        return [kind for kind in kinds if kind.keys() & self.spec.inputs.keys()]

    def prepared(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        made, processor = super().prepared(inputs, given), self.configs.processor
        texts = [inputs] if isinstance(inputs, str) else list(inputs) if is_text(inputs) else []
        if not (texts and all(isinstance(each, str) for each in texts) and isinstance(processor, SentenceProcessor)):
            if self._prompt and texts:
                raise Error("This export has no saved prompts for such inputs. Put the prompt before each text.")
            return made
        prompt = processor.resolve_prompt(self._prompt.get("prompt"), self._prompt.get("prompt_name"))
        tokens = processor(texts, prompt=prompt, return_tensors="np")
        if not given.keys() & self.spec.inputs.keys():
            self._texts, self._text_ids = [str(each) for each in texts], tokens["input_ids"]
        return {**{name: np.asarray(each) for name, each in tokens.items() if name in self.spec.inputs}, **given}

    def call(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        return embed(self.model, **tensors)

    def both(self, engine: Engine) -> tuple[Arrays, Arrays]:
        expected, actual = super().both(engine)
        if EMBEDDING in expected and self._are_the_texts(self.feeds[0]):
            with explain_errors("The reference cannot encode the texts", "Pass the model that this graph came from."):
                encoded = encode(self.model, self._texts, **self._prompt)
            images = expected[EMBEDDING][len(encoded) :]
            expected = {**expected, EMBEDDING: np.concatenate([encoded, images]) if len(images) else encoded}
        return expected, actual

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        labels = [label for arrays in self.feeds for label in self._labels(arrays)]
        name = EMBEDDING if EMBEDDING in expected else next(iter(expected))
        order = self._order if len(self._order) == len(labels) else list(range(len(labels)))
        return similarities(
            {name: expected[name][order]}, {name: actual[name][order]}, name, [labels[at] for at in order]
        )

    def _are_the_texts(self, arrays: Arrays) -> bool:
        """Not once they were cut to fit the graph, or other tensors have taken their place."""
        return bool(self._texts) and np.array_equal(arrays.get("input_ids", ()), self._text_ids)

    def _labels(self, arrays: Arrays) -> list[str]:
        if "input_ids" in arrays:
            return self._texts if self._are_the_texts(arrays) else texts_in(arrays, self.configs.tokenizer)
        return [f"image {row}" for row in range(len(arrays["pixel_values"]))]


def embed(model: Any, /, **features: Any) -> Mapping[str, Any]:
    """What `encode` computes from the tokens or pixels."""
    if PROMPT_LENGTH in features:
        features[PROMPT_LENGTH] = features[PROMPT_LENGTH].reshape(1)
    outputs = dict(model({**features, "modality": "image" if "pixel_values" in features else "text"}))
    if model.truncate_dim is not None and EMBEDDING in outputs:
        outputs[EMBEDDING] = outputs[EMBEDDING][..., : model.truncate_dim]
    return outputs


def encode(model: Any, texts: list[str], prompt: str | None = None, prompt_name: str | None = None) -> np.ndarray:
    """`model.encode`, without the marks that it leaves on the model."""
    memos = [name for name in _MEMOS if hasattr(model[0], name)]
    fresh = [Patch((model[0], name), {}, "The model is to be left as it was found.") for name in memos]
    # `inference_mode` has done what `eval` is for, and can take it back.
    no_eval = Patch((model, "eval"), lambda self: self, "The model is to be left as it was found.")
    with apply_patches([*inference_mode(model), *fresh, no_eval]):
        return np.asarray(model.encode(texts, prompt=prompt, prompt_name=prompt_name, show_progress_bar=False))
