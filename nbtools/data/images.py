"""Pictures as people have them, turned into what a vision encoder reads."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from nbtools.base.errors import Error, explain_errors
from nbtools.data.inputs import as_array

_CHANNELS = (1, 2, 3, 4)


def opened_images(inputs: Any, name: str = "pixel_values") -> list[Image.Image]:
    pictures = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not pictures:
        raise Error("The list of images is empty. Give at least one.")
    return [_in_rgb(_opened(picture, name)) for picture in pictures]


def image_features(inputs: Any, processor: Any, name: str) -> Mapping[str, Any]:
    in_rgb = opened_images(inputs, name)
    with explain_errors("The images cannot be prepared", f"Run the processor yourself and pass {name}=."):
        return dict(processor(images=in_rgb, return_tensors="pt"))


def _opened(picture: Any, name: str) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, str | os.PathLike):
        with (
            explain_errors(
                f"{os.fspath(picture)!r} cannot be read as an image", "This model takes images, or their paths."
            ),
            Image.open(Path(picture).expanduser()) as file,
        ):
            return ImageOps.exif_transpose(file)
    pixels = as_array("The image", picture)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if (
        pixels.dtype.kind not in "biuf"
        or not pixels.size
        or (pixels.ndim != 2 and pixels.shape[2:] not in zip(_CHANNELS))
    ):
        raise Error(
            f"An image is a PIL image, a path, or an array of (height, width, channels); this is {pixels.dtype} of "
            f"shape {pixels.shape}. Give several as a list, and what the processor made as {name}=."
        )
    return Image.fromarray(_as_bytes(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, name))


def _as_bytes(pixels: np.ndarray, name: str) -> np.ndarray:
    """Floats run to 1 or to 255, as in transformers, and 16-bit samples to 65535."""
    is_unit = pixels.dtype.kind in "bf" and pixels.max() <= 1
    white = 1 if is_unit else 65535 if pixels.dtype.kind == "u" and pixels.itemsize == 2 else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise Error(
            f"The image's values run from {pixels.min():g} to {pixels.max():g}, not from 0 to 1 or 255. "
            f"If the processor has normalised them already, pass them as {name}=."
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)


def _in_rgb(image: Image.Image) -> Image.Image:
    """Upright, and on white: merely dropping the alpha would leave dark writing on a black ground."""
    with explain_errors("The image cannot be decoded", "Check that its file is whole."):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            # Pillow's own conversion cuts these off at 255.
            image = Image.fromarray(_as_bytes(np.asarray(image), "pixel_values"))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
