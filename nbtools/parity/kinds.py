"""What a model reads, and how many inputs it was given."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real

from nbtools.bundle.bundle import Bundle


def kind_read_by(bundle: Bundle) -> str:
    """Text, audio or an image; empty for a foreign file."""
    if bundle.text:
        return bundle.text.source.kind if bundle.text.source else "text"
    if bundle.forward:
        names = bundle.forward.inputs
        return "text" if "input_ids" in names else "image" if "pixel_values" in names else "audio"
    return ""


def is_several(inputs: object) -> bool:
    """A list of numbers is one recording or one row of ids, and a list of messages is one chat."""
    if not isinstance(inputs, list | tuple) or not inputs:
        return False
    return not isinstance(inputs[0], Real) and not (isinstance(inputs[0], Mapping) and "role" in inputs[0])
