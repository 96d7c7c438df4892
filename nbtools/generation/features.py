"""The halves of a processor, and recordings as what an audio encoder reads."""

from __future__ import annotations

from typing import Any

from nbtools.base.errors import explained
from nbtools.generation.audio import recordings


def image_processor_in(processor: Any) -> Any:
    found = getattr(processor, "image_processor", processor)
    return found if "pixel_values" in getattr(found, "model_input_names", ()) else None


def extractor_in(processor: Any) -> Any:
    found = getattr(processor, "feature_extractor", processor)
    return found if hasattr(found, "sampling_rate") else None


def audio_features(inputs: Any, rate: Any, extractor: Any) -> dict[str, Any]:
    """With a mask or without one, as the extractor's checkpoint was trained."""
    samples = recordings(inputs, rate, extractor.sampling_rate)
    padding = {"padding": True} if "input_values" in extractor.model_input_names else {}
    with explained("The recordings cannot be prepared", "Run the processor yourself and pass what it makes."):
        return dict(extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding))
