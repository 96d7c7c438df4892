"""Find the image or audio component of a transformers processor, and run the audio one."""

from __future__ import annotations

from typing import Any

from nbtools.base.errors import Error, explain_errors
from nbtools.data.audio import load_recordings


def find_image_processor(processor: Any) -> Any:
    """Return the image processor that `processor` is or holds, or `None`."""
    found = getattr(processor, "image_processor", processor)
    return found if "pixel_values" in getattr(found, "model_input_names", ()) else None


def find_feature_extractor(processor: Any) -> Any:
    """Return the audio feature extractor that `processor` is or holds, or `None`."""
    found = getattr(processor, "feature_extractor", processor)
    return found if hasattr(found, "sampling_rate") else None


def compute_audio_features(inputs: Any, rate: Any, extractor: Any) -> dict[str, Any]:
    """Turn recordings into model inputs. There is an attention mask only if the checkpoint was trained with one."""
    samples = load_recordings(inputs, rate, extractor.sampling_rate)
    refuse_truncation(max(map(len, samples)), extractor)
    padding = {"padding": True} if "input_values" in extractor.model_input_names else {}
    with explain_errors("The recordings cannot be prepared", "Run the processor yourself and pass what it makes."):
        return dict(extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding))


def refuse_truncation(longest: int, extractor: Any) -> None:
    """Refuse audio longer than the extractor's fixed window, since the extractor would silently truncate it."""
    rate = extractor.sampling_rate
    window = getattr(extractor, "n_samples", None)
    # With "fusion", CLAP reads a shrunken copy of the whole recording.
    if window is None and getattr(extractor, "truncation", None) != "fusion":
        window = getattr(extractor, "nb_max_samples", None)
    if type(extractor).__name__ == "ASTFeatureExtractor":
        # Frames of 25 ms, one each 10 ms.
        window = (extractor.max_length * 10 + 25) * rate // 1000 - 1
    # Only a toy model has a window below one second, and the built-in samples have to pass there too.
    if window and longest > max(window, rate):
        raise Error(
            f"A recording is {longest / rate:.1f} s long, and this model hears only {window / rate:.1f} s. "
            "Cut it into pieces of at most that length, and pass them as a list."
        )
