"""What a model reads."""

from __future__ import annotations

from nbtools.bundle.bundle import Bundle


def kind_read_by(bundle: Bundle) -> str:
    """Text, audio or an image; empty for a foreign file."""
    if bundle.text:
        return bundle.text.source.kind if bundle.text.source else "text"
    if bundle.forward:
        names = bundle.forward.inputs
        return "text" if "input_ids" in names else "image" if "pixel_values" in names else "audio"
    return ""
