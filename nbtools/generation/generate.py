"""Run a request, on the graph or on any model that has transformers' `generate`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import explained
from nbtools.generation.request import Request
from nbtools.generation.result import Generation


def generate(model: Any, request: Request, tokenizer: Any, keep_scores: bool = False) -> Generation:
    # A status line would break up the text that a streamer prints.
    shown = nullcontext() if "streamer" in request.settings else progress.task("Generating")
    with shown, explained("Generation failed", "Check the settings that were passed."):
        output = model.generate(**request.arguments(**({"output_scores": True} if keep_scores else {})))
    sequences = output.sequences.numpy()
    new = [new_tokens(row, request) for row in sequences]
    keep_scores = keep_scores or request.settings.get("output_scores", False)
    return Generation(
        sequences=sequences,
        text=None if tokenizer is None else [tokenizer.decode(row, skip_special_tokens=True) for row in new],
        sequences_scores=_array(output.get("sequences_scores")),
        scores=_arrays(output.get("scores")) if keep_scores else None,
        logits=_arrays(output.get("logits")),
        beam_indices=_array(output.get("beam_indices")),
    )


def new_tokens(sequence: np.ndarray, request: Request) -> list[int]:
    """What follows the prompt, up to its end token. The padding after that may be an ordinary token."""
    new = sequence[request.input_ids.shape[1] :]
    ends = np.flatnonzero(np.isin(new, request.end_tokens))
    return list(map(int, new[: ends[0] + 1] if ends.size else new))


def _array(tensor: Any) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy()


def _arrays(tensors: Any) -> tuple[np.ndarray, ...] | None:
    return None if tensors is None else tuple(tensor.numpy() for tensor in tensors)
