"""An interactive image for segmentation: clicks and boxes go to the user's function, and its mask is overlaid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anywidget
import numpy as np
import traitlets
from PIL import Image

from nbtools.base.errors import Error, explain_errors
from nbtools.data.images import load_images
from nbtools.data.inputs import as_array
from nbtools.render.previews import encode_thumbnail, to_data_url
from nbtools.widgets.display import display_with_fallback
from nbtools.widgets.scripts import bundle_script

_TINT = (30, 144, 255)
_OPACITY = 140
_MAX_DISPLAY_SIZE = (900, 900)


class Pointer(anywidget.AnyWidget):
    """An image that collects point and box prompts, and overlays the mask that `segment` returns for them."""

    _esm = bundle_script("pointing/pointer.js")

    _size: Any = traitlets.List().tag(sync=True)
    _picture = traitlets.Unicode().tag(sync=True)
    _error = traitlets.Unicode().tag(sync=True)
    prompt = traitlets.Dict().tag(sync=True)
    """The `points` as x and y in the image's pixels, their `labels`, and the `box` or `None`."""

    def __init__(self, image: Image.Image, segment: Callable[..., Any]) -> None:
        super().__init__(
            _size=list(image.size), _picture=_to_data_url(image), prompt={"points": [], "labels": [], "box": None}
        )
        self._image, self._segment = image, segment
        self.observe(self._show_mask, "prompt")

    def _show_mask(self, _change: object) -> None:
        shown = self._image.copy()
        self._error = ""
        try:
            if self.prompt["points"] or self.prompt["box"]:
                with explain_errors("The function failed", "Call it by hand to see where."):
                    mask = as_array("The mask", self._segment(**self.prompt))
                if mask.shape != self._image.size[::-1]:
                    raise Error(f"The mask has the shape {mask.shape}. Return one of {self._image.size[::-1]}.")
                shown.paste(_TINT, mask=Image.fromarray(((mask > 0) * _OPACITY).astype(np.uint8)))
        except Error as error:
            self._error = str(error)
        self._picture = _to_data_url(shown)

    def _ipython_display_(self) -> None:
        shown = self._repr_mimebundle_()
        still = f'<img style="max-width:100%" alt="The image to point at" src="{self._picture}">'
        display_with_fallback({**(shown[0] if shown else {}), "text/plain": "An image to point at", "text/html": still})


def pointer(image: Any, segment: Callable[..., Any]) -> Pointer:
    """Show an image, and segment it whenever the user clicks or drags a box on it.

    Args:
        image: A PIL image, an array or a path.
        segment: Called as `segment(points=, labels=, box=)`. `points` are `[x, y]` in pixels, each label is 1 to
            include or 0 to exclude, and `box` is `[left, top, right, bottom]` or `None`. It returns a mask of shape
            `(height, width)`.

    Returns:
        The widget. Its `.prompt` holds the current points, labels and box.

    Raises:
        Error: If `segment` is not callable, or the image cannot be opened.
    """
    if not callable(segment):
        raise Error(f"segment must be a function of points, labels and box, not {type(segment).__name__}.")
    return Pointer(load_images([image])[0], segment)


def _to_data_url(image: Image.Image) -> str:
    return to_data_url(encode_thumbnail(image, _MAX_DISPLAY_SIZE), "image/jpeg")
