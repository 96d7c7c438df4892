"""Each row of a batch also gets a label, so that a result can be shown beside its input."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtools.data.text import is_batch

if TYPE_CHECKING:
    from nbtools.data.inputs import Arrays
    from nbtools.parity.forward.case import ForwardCase

_NOUNS = {"pixel_values": "image", "input_values": "recording", "input_features": "recording"}


def name_inputs(test_case: ForwardCase, rows: int, noun: str | None = None) -> list[str]:
    """Label each row with the user's own text or path, else with its decoded tokens, else with `noun` and a number."""
    if test_case.pairs:
        return [" | ".join(pair) for pair in test_case.pairs]
    tokenizer = test_case.configs.tokenizer
    first = test_case.feeds[0]
    if noun is None and tokenizer is not None and _has_token_rows(first, rows):
        fallbacks = tokenizer.batch_decode(first["input_ids"], skip_special_tokens=True)
    else:
        noun = noun or next((_NOUNS[name] for name in first if name in _NOUNS), "input")
        fallbacks = [f"{noun} {row}" for row in range(rows)]
    given = list(test_case.inputs) if is_batch(test_case.inputs) else [test_case.inputs]
    if len(given) != rows:
        return list(fallbacks)
    names = name_files(given)
    return [name if isinstance(name, str) else fallback for name, fallback in zip(names, fallbacks, strict=True)]


def name_files(inputs: Sequence[Any]) -> list[Any]:
    """Replace each path object by its path from the folder that they all share. Other inputs stay as they are."""
    shared = Path()
    with suppress(ValueError):  # There are none, or only some are absolute.
        shared = Path(os.path.commonpath([Path(each).parent for each in inputs if isinstance(each, os.PathLike)]))
    return [
        str(Path(each).relative_to(shared) if shared.parts else Path(each)) if isinstance(each, os.PathLike) else each
        for each in inputs
    ]


def _has_token_rows(arrays: Arrays, rows: int) -> bool:
    return "input_ids" in arrays and arrays["input_ids"].shape[:-1] == (rows,)
