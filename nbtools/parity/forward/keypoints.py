"""Compare pose estimation models by where their keypoints fall."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_count
from nbtools.data.images import load_images
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import cosine_distance
from nbtools.data.processors import find_image_processor
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import COSINE, Exhibit

EXPERT = "dataset_index"


@dataclass(frozen=True, eq=False, kw_only=True)
class Keypoints(Exhibit):
    """The keypoints of the crop on which the two sides differ most."""

    pixels: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    """The peak of each heatmap, as x and y in the crop's pixels."""
    row: int
    """The index of the crop that is shown."""
    inputs: list[str]
    distances: np.ndarray
    """For every crop, how far each keypoint lies from PyTorch's, in pixels."""


class KeypointCase(ForwardCase):
    """The test case of a model that gives a heatmap for each keypoint of a person."""

    _boxes_per_image: Sequence[int] = ()

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Add each row's expert, if the model has experts: the given ones, or else each of them in turn."""
        expert = given.pop(EXPERT, None) if EXPERT in self.spec.inputs else None
        (whole,) = super().passes(inputs, given)
        if EXPERT not in self.spec.inputs or "pixel_values" not in whole:
            return [whole]
        rows = np.arange(len(whole["pixel_values"]))
        experts = rows % (int(self.spec.inputs[EXPERT].span[1]) + 1) if expert is None else expert
        return [{**whole, EXPERT: np.full(len(rows), experts) if isinstance(experts, int) else experts}]

    def preprocess(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Crop the images to `boxes=`, as the processor does. By default each whole image is one person."""
        if not (processor := find_image_processor(self.configs.processor)):
            raise Error("This model came with no processor. Pass pixel_values=.")
        images = load_images(inputs)
        boxes = given.pop("boxes", [[[0, 0, *image.size]] for image in images])
        with explain_errors(
            "The images cannot be cropped", "Give boxes= a list of [x, y, width, height] for each image."
        ):
            self._boxes_per_image = [len(each) for each in boxes[: len(images)]]
            return {**processor(images, boxes=boxes, return_tensors="pt"), **given}

    def prepare_samples(self) -> dict[str, Any]:
        return (
            self.preprocess(self.draw_sample_images(), {})
            if find_image_processor(self.configs.processor)
            else self.draw_dummies()
        )

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        pixels = self.feeds[0]["pixel_values"]
        theirs, ours = (_find_peaks(each["heatmaps"], pixels.shape[2:]) for each in (expected, actual))
        distances = np.linalg.norm(theirs - ours, axis=-1)
        row = int(distances.sum(axis=1).argmax())
        farthest = f", and the farthest is {distances.max():.0f} pixels off" if distances.any() else ""
        keypoints = format_count(distances.size, "keypoint")
        return Keypoints(
            summary=f"{(distances == 0).sum()} of {keypoints} fall in the same place{farthest}.",
            harm=cosine_distance(expected["heatmaps"], actual["heatmaps"]),
            measure=COSINE,
            pixels=pixels[row],
            expected=theirs[row],
            actual=ours[row],
            row=row,
            inputs=self._name_crops(len(pixels)),
            distances=distances,
        )

    def _name_crops(self, rows: int) -> list[str]:
        if sum(self._boxes_per_image) != rows:
            return name_inputs(self, rows, "crop")
        images = zip(name_inputs(self, len(self._boxes_per_image), "image"), self._boxes_per_image, strict=True)
        return [name + f", box {box}" * (count > 1) for name, count in images for box in range(count)]


def _find_peaks(heatmaps: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Find each heatmap's peak, as x and y in an image of `size`."""
    grid = heatmaps.shape[2:]
    cells = np.stack(np.unravel_index(heatmaps.reshape(*heatmaps.shape[:2], -1).argmax(axis=-1), grid), axis=-1)
    return np.asarray((cells + 0.5) * size / grid)[..., ::-1]
