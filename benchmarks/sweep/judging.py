"""Build, export and optimize one architecture, and compare it with PyTorch's own `generate` or `forward`.

The inputs and the tolerance are the sweep's own, so that the outcome does not rest on the export's verification.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import nbtools as nb
from benchmarks.sweep.inputs import find_media_kind, make_test_cases, reads_images
from benchmarks.sweep.results import Outcome
from nbtools.base.errors import summarize_error
from nbtools.compat import transformers_caches
from nbtools.models.common.shrunk_models import build_shrunk_model

TOLERANCE = 1e-4
"""The largest error of an exact graph, as a share of PyTorch's largest logit."""

_GENERATE = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "num_beams": 1}
_TEXT_INPUTS = {"input_ids", "attention_mask"}
_GENERATING = ("causal", "seq2seq", "image-text")


def judge_architecture(
    mapping: str, model_type: str, on_runnable: Callable[[], None] = lambda: None, *, build_only: bool = False
) -> tuple[Outcome, str]:
    """Return the outcome and its cause. `on_runnable` is called once PyTorch has run the model."""
    try:
        model = build_shrunk_model(model_type, mapping)
    except Exception as error:
        return Outcome.NOT_BUILT, _describe(error)
    generates = mapping in _GENERATING
    try:
        cases = make_test_cases(mapping, model)
        with torch.no_grad():
            expected = [_run_pytorch(model, case, generates) for case in cases]
    except Exception as error:
        return Outcome.NOT_RUN, _describe(error)
    on_runnable()
    if build_only:
        return Outcome.BUILT, ""
    try:
        session = nb.export(model)
        session.optimize()
        compare = compare_generation if generates else compare_forward
        faults = [compare(session, case, each) for case, each in zip(cases, expected, strict=True)]
    except nb.Error as error:
        return Outcome.REFUSED, _describe(error)
    except Exception as error:
        return Outcome.CRASHED, _describe(error)
    if fault := next(filter(None, faults), None):
        return Outcome.WRONG, fault
    if reads_images(mapping, model) and not any(
        name.startswith(("pixel", "flattened")) for each in cases for name in each
    ):
        return Outcome.TEXT_ONLY, "The sweep cannot make an image input for it, and judged only text."
    if find_media_kind(mapping, model) == "audio" and all(case.keys() <= _TEXT_INPUTS for case in cases):
        return Outcome.TEXT_ONLY, "The sweep cannot make an audio input for it, and judged only text."
    if generates and _has_cache(expected[0]) and not session.bundle.cache.states:
        return Outcome.NO_CACHE, "PyTorch keeps a cache, and the graph has none."
    return Outcome.EXACT, ""


def _run_pytorch(model: Any, case: dict[str, Any], generates: bool) -> Any:
    if generates:
        result = model.generate(**case, **_GENERATE, output_logits=True, return_dict_in_generate=True)
        logits = torch.stack(result.logits)
    else:
        result = model(**case)
        logits = result[_name_logits(result)]
    if logits.isnan().any() or not logits.std():
        raise ValueError("The logits of the tiny model are constant or not numbers.")
    return result


def _name_logits(output: Any) -> str:
    """A few classifiers return them under another name."""
    return "logits" if "logits" in output else next(iter(output))


def _has_cache(generated: Any) -> bool:
    """`generate` returns a cache even if the model has left it empty."""
    cache = generated.get(transformers_caches.ARGUMENT)
    if isinstance(cache, transformers.Cache):
        return any(transformers_caches.read_cache(cache)[0])
    return cache is not None


def compare_generation(session: Any, case: dict[str, Any], expected: Any) -> str | None:
    """Say how the session's logits and tokens differ from PyTorch's, if they do."""
    # Asking for the logits selects transformers' loop, so the default search is run as well.
    with_logits = session.generate(**case, **_GENERATE, output_logits=True, return_dict_in_generate=True)
    if fault := _compare_logits(np.stack(with_logits.logits), torch.stack(expected.logits).numpy()):
        return fault
    for result in (with_logits, session.generate(**case, **_GENERATE)):
        if not np.array_equal(result.sequences, expected.sequences.numpy()):
            return "The tokens differ."
    return None


def compare_forward(session: Any, case: dict[str, Any], expected: Any) -> str | None:
    """Say how the session's logits differ from PyTorch's outside the padding, if they do."""
    name = _name_logits(expected)
    actual, wanted = session.run(**case)[name], expected[name].numpy()
    mask = case.get("attention_mask")
    if mask is not None and actual.shape == wanted.shape and wanted.shape[:2] == mask.shape:
        actual, wanted = (each[mask.numpy() == 1] for each in (actual, wanted))
    return _compare_logits(actual, wanted)


def _compare_logits(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.shape != expected.shape:
        return f"The logits have the shape {actual.shape}, and PyTorch's {expected.shape}."
    # Some models rule tokens out with the lowest float, which would set the scale.
    allowed = expected > -1e30
    error = np.abs(actual[allowed] - expected[allowed]).max() / np.abs(expected[allowed]).max()
    if (actual[~allowed] > -1e30).any():
        return "A token that PyTorch rules out has a logit."
    return None if error <= TOLERANCE else f"The logits differ by {error:.1e} of the largest."


def _describe(error: Exception) -> str:
    if isinstance(error, nb.Error):
        return " ".join(str(error).split())
    cause = error.__cause__ if type(error).__name__.startswith("StrictDataclass") and error.__cause__ else error
    return f"{type(cause).__name__}: {summarize_error(cause)}"
