"""Image-text models such as CLIP are compared by which text they pick for each image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import cosine_distance, softmax
from nbtools.data.text import is_text
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.embeddings import Similarities, decode_texts
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import COSINE, Exhibit


class CaptionCase(ForwardCase):
    """The test case of a model that scores images against texts."""

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Combine `inputs`, which are images or texts, with `text=`. Built-in samples fill in a missing side."""
        texts = given.pop("text", None)
        self._has_own_images = texts is not None or "input_ids" in given or not is_text(inputs)
        (whole,) = super().passes(inputs, {**({} if texts is None else self.preprocess(texts, {})), **given})
        samples = self.crop_to_fit(self.prepare_samples())
        if "input_ids" in whole:
            samples = {"pixel_values": samples["pixel_values"]}
        return [{**samples, **whole}]

    def preprocess(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Prepare texts or images. Once there are texts, a string can only be the path of an image."""
        return {**self.prepare_images(inputs), **given} if "input_ids" in given else super().preprocess(inputs, given)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        theirs, ours = (softmax(each["logits_per_image"]) for each in (expected, actual))
        same = int((theirs.argmax(axis=1) == ours.argmax(axis=1)).sum())
        images = name_inputs(self, len(theirs), "image")
        return Similarities(
            summary=f"The best text is the same for {same} of {format_count(len(theirs), 'image')}.",
            harm=max(cosine_distance(expected[name], actual[name]) for name in ("text_embeds", "image_embeds")),
            measure=COSINE,
            title="probability of each text, for each image",
            rows=decode_texts(self.feeds[0], self.configs.tokenizer),
            columns=images if self._has_own_images else [f"image {row}" for row in range(len(theirs))],
            expected=theirs.T,
            actual=ours.T,
        )
