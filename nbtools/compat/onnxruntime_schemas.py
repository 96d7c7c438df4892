"""ONNX Runtime's operator schemas, which only its private bindings expose."""

from __future__ import annotations

from typing import Any

from onnxruntime.capi import _pybind_state

OperatorSchema = Any
"""Has `domain`, `name` and `since_version`, and `inputs` and `outputs`, each with `types` and `typeStr`."""


def list_operator_schemas() -> list[OperatorSchema]:
    """List every version of every operator that ONNX Runtime knows, its contrib operators included."""
    return list(_pybind_state.get_all_operator_schema())
