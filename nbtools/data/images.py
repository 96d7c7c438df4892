"""Load images from files, arrays or PIL objects, and run an image processor on them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nbtools.base.errors import Error, explain_errors
from nbtools.data.inputs import as_array

_CHANNELS = (1, 2, 3, 4)


def load_images(inputs: Any, name: str = "pixel_values") -> list[Image.Image]:
    """Load one image or a list of them as upright RGB. `name` is the model input that errors suggest instead."""
    sources = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not sources:
        raise Error("The list of images is empty. Give at least one.")
    return [to_rgb(_open_image(source, name)) for source in sources]


def compute_image_features(inputs: Any, processor: Any, name: str) -> Mapping[str, Any]:
    """Turn images into model inputs, of which `name` is the main one."""
    images = load_images(inputs, name)
    with explain_errors("The images cannot be prepared", f"Run the processor yourself and pass {name}=."):
        return dict(processor(images=images, return_tensors="pt"))


def open_image_file(file: BinaryIO) -> Image.Image:
    """Open an image with Pillow, or as HEIC, which phones write. Raises the decoder's own errors."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        import pillow_heif

        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise ValueError("It is damaged, or in no known image format") from None
        # Not through its plugin, which would change what Pillow opens in the user's own code.
        image: Image.Image = pillow_heif.open_heif(file).to_pillow()
        return image


def _open_image(source: Any, name: str) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str | os.PathLike):
        with (
            explain_errors(
                f"{os.fspath(source)!r} cannot be read as an image", "This model takes images, or their paths."
            ),
            Path(source).expanduser().open("rb") as file,
        ):
            return ImageOps.exif_transpose(open_image_file(file))
    pixels = as_array("The image", source)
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
    return Image.fromarray(_to_uint8(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, name))


def _to_uint8(pixels: np.ndarray, name: str) -> np.ndarray:
    """Rescale to uint8. Floats may range to 1 or to 255, as in transformers, and 16-bit integers to 65535."""
    is_unit = pixels.dtype.kind in "bf" and pixels.max() <= 1
    white = 1 if is_unit else 65535 if pixels.dtype.kind == "u" and pixels.itemsize == 2 else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise Error(
            f"The image's values run from {pixels.min():g} to {pixels.max():g}, not from 0 to 1 or 255. "
            f"If the processor has normalised them already, pass them as {name}=."
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    """Rotate by the EXIF tag and composite on white. Merely dropping the alpha would leave dark text on black."""
    with explain_errors("The image cannot be decoded", "Check that its file is whole."):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            # Pillow's own conversion cuts these off at 255.
            image = Image.fromarray(_to_uint8(np.asarray(image), "pixel_values"))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
