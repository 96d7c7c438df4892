"""Flatten whatever a model returns into named tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

_UNNAMED = "output"


def name_tensor_outputs(result: Any) -> dict[str, torch.Tensor]:
    """Name each tensor: a bare one is `output`, a tuple's first `output_0`, and a nested one `hidden_states.0`."""
    return {name: each for name, each in flatten_outputs(result).items() if isinstance(each, torch.Tensor)}


def flatten_outputs(result: Any) -> dict[str, Any]:
    """Name each leaf of `result`, including those that are not tensors."""
    result = result._asdict() if hasattr(result, "_asdict") else _dataclass_to_dict(result)
    if isinstance(result, list | tuple):
        result = {f"{_UNNAMED}_{index}": each for index, each in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = {_UNNAMED: result}
    return dict(pair for name, each in result.items() for pair in _list_leaves(str(name), each))


def call_forward(model: torch.nn.Module, /, **arguments: Any) -> dict[str, torch.Tensor]:
    """Call the model, and return its tensors by name."""
    return name_tensor_outputs(model(**arguments))


def _dataclass_to_dict(value: Any) -> Any:
    """Convert a dataclass to a dict, and return anything else unchanged."""
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value


def _list_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = _dataclass_to_dict(value)
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _list_leaves(f"{name}.{key}", each)
    elif value is not None:
        yield name, value
