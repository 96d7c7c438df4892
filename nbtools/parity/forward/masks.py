"""Compare promptable segmentation models by the overlap (IoU) of their masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_count
from nbtools.data.images import load_images
from nbtools.data.inputs import Arrays
from nbtools.data.samples import SCENE_POINTS
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import OVERLAP, Exhibit
from nbtools.runtime.engine import Engine

_PROMPTS = ("input_points", "input_labels", "input_boxes")


@dataclass(frozen=True, eq=False, kw_only=True)
class Masks(Exhibit):
    """The masks of the image on which the two sides differ most. Coordinates are pixels of the model's square input."""

    side: int
    pixels: np.ndarray | None
    points: np.ndarray
    """Of shape (prompts, points, 3), with x, y and the label of each point."""
    boxes: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    """For each prompt, the mask that PyTorch rates best."""
    row: int
    """The index of the image that is shown."""
    inputs: list[str]
    overlaps: list[float]
    """For every image, the mean IoU of its masks."""


class MaskCase(ForwardCase):
    """The test case of a model that segments an image at given points or boxes."""

    def preprocess(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Prepare images with their points and boxes, given in each image's own pixels. The default is the centre."""
        if not hasattr(self.configs.processor, "image_processor"):
            raise Error("This model came with no processor. Pass pixel_values= and input_points=.")
        images = load_images(inputs)
        prompts = {name: given.pop(name) for name in _PROMPTS if name in given}
        if not prompts:
            prompts = {"input_points": [[[[image.width / 2, image.height / 2]]] for image in images]}
        with explain_errors(
            "The images and prompts cannot be prepared", "Give a list of points or boxes for each image."
        ):
            return {**self.configs.processor(images=images, **prompts, return_tensors="pt"), **given}

    def prepare_samples(self) -> dict[str, Any]:
        if hasattr(self.configs.processor, "image_processor"):
            return self.preprocess(self.draw_sample_images()[:1], {"input_points": SCENE_POINTS})
        return {name: array[:1] for name, array in self.draw_dummies().items()}

    def both(self, engine: Engine) -> tuple[Arrays, Arrays]:
        if not self.feeds[0].keys() & _PROMPTS:
            raise Error("There is nothing to segment. Pass input_points= or input_boxes= as well.")
        return super().both(engine)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        theirs, ours = expected["pred_masks"] > 0, actual["pred_masks"] > 0
        union = (theirs | ours).sum(axis=(-2, -1))
        missed = (theirs ^ ours).sum(axis=(-2, -1)) / np.maximum(union, 1)
        row = int(missed.mean(axis=(1, 2)).argmax())
        given = self.feeds[0]
        prompts = np.arange(theirs.shape[1])
        best = expected["iou_scores"][row].argmax(axis=-1)
        points = given["input_points"][row] if "input_points" in given else np.zeros((len(prompts), 0, 2))
        labels = given["input_labels"][row] if "input_labels" in given else np.ones(points.shape[:2])
        masks = format_count(missed.size, "mask")
        return Masks(
            summary=f"The {masks} overlap PyTorch's with a mean IoU of {1 - missed.mean():.4f}.",
            harm=float(missed.mean()),
            measure=OVERLAP,
            side=int(self.spec.inputs["pixel_values"].shape[-1]),
            pixels=given["pixel_values"][row] if "pixel_values" in given else None,
            points=np.concatenate([points, labels[..., None]], axis=-1),
            boxes=given["input_boxes"][row] if "input_boxes" in given else np.zeros((0, 4)),
            expected=theirs[row, prompts, best],
            actual=ours[row, prompts, best],
            row=row,
            inputs=name_inputs(self, len(theirs), "image"),
            overlaps=(1 - missed.mean(axis=(1, 2))).tolist(),
        )
