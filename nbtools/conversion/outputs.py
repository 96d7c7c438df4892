"""Whatever a model returns, as named tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

_UNNAMED = "output"


def named_outputs(result: Any) -> dict[str, Any]:
    """A bare tensor is `output`, a tuple `output_0` and so on, and what is nested `hidden_states.0`."""
    return {name: each for name, each in flatten_outputs(result).items() if isinstance(each, torch.Tensor)}


def flatten_outputs(result: Any) -> dict[str, Any]:
    """As `named_outputs`, and with what is no tensor."""
    result = result._asdict() if hasattr(result, "_asdict") else _as_mapping(result)
    if isinstance(result, list | tuple):
        result = {f"{_UNNAMED}_{index}": each for index, each in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = {_UNNAMED: result}
    return dict(pair for name, each in result.items() for pair in _leaves(str(name), each))


def whole_pass(model: Any, /, **arguments: Any) -> dict[str, Any]:
    return named_outputs(model(**arguments))


def _as_mapping(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = _as_mapping(value)
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", each)
    elif value is not None:
        yield name, value
