"""Whatever a model returns, as named tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_UNNAMED = "output"


def named_outputs(result: Any) -> dict[str, Any]:
    """A bare tensor is `output`, a tuple `output_0` and so on, and what is nested `hidden_states.0`."""
    result = result._asdict() if hasattr(result, "_asdict") else result
    if isinstance(result, list | tuple):
        result = {f"{_UNNAMED}_{index}": each for index, each in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = {_UNNAMED: result}
    return dict(pair for name, each in result.items() for pair in _tensors(str(name), each))


def whole_pass(model: Any, /, **arguments: Any) -> dict[str, Any]:
    return named_outputs(model(**arguments))


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}", each)
