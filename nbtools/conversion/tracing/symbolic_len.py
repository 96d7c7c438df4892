"""Keep `len(tensor)` symbolic in transformers' model code. Python's own gives an int, which freezes that axis."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def _measure(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


@contextmanager
def keep_len_symbolic(model: torch.nn.Module) -> Iterator[None]:
    """Shadow `len` in each file of transformers that defines one of the model's modules."""
    names = {type(module).__module__ for module in model.modules()}
    sources = [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]
    shadowed = [source for source in sources if "len" not in source]
    try:
        for source in shadowed:
            source["len"] = _measure
        yield
    finally:
        for source in shadowed:
            source.pop("len", None)
