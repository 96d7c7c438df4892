"""Store arrays, infinities and dtypes, which JSON has no notation for, so that a recipe replays them bit for bit.

| Given | Stored |
|---|---|
| `np.float16`, `torch.float16` | `"float16"` |
| `float("inf")` | `{"float": "inf"}` |
| An array or a tensor | `{"dtype": "float32", "shape": [2], "values": [0.5, 1.0]}`, or many as `"base64"` |
"""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, explain_errors, unknown_name_error
from nbtools.base.wording import format_bytes
from nbtools.data.inputs import as_array
from nbtools.graph.weights import dtype_name
from nbtools.surgery.parameters import StoredAs

MAX_ARRAY_BYTES = 256_000_000
DTYPES = {dtype_name(dtype): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}

_MAX_LISTED_VALUES = 64
# As in ONNX and PyTorch, and unlike in NumPy, "float" has 32 bits.
_DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "fp16": "float16", "fp32": "float32"}
_PYTHON_TYPES: dict[object, str] = {float: "float32", int: "int64", bool: "bool"}


def parse_dtype(given: Any) -> ir.DataType:
    """Read a type from its name, from NumPy's, PyTorch's or Python's object for it, or from its number in ONNX."""
    if isinstance(given, int) and not isinstance(given, bool) and given in DTYPES.values():
        return ir.DataType(given)
    if isinstance(given, type):
        name = _PYTHON_TYPES.get(given, given.__name__)
    else:
        name = str(given).removeprefix("torch.").removeprefix("np.").lower()
    if (name := _DTYPE_ALIASES.get(name, name)) not in DTYPES:
        raise unknown_name_error("dtype", name, DTYPES)
    return DTYPES[name]


def encode_dtypes(given: Any) -> Any:
    """Store each value of a dict as a type's name."""
    if not isinstance(given, Mapping):
        return given
    return {name: dtype_name(parse_dtype(dtype)) for name, dtype in given.items()}


def encode_value(given: Any) -> Any:
    """Convert an attribute, a constant or an operand to plain JSON. A stored form stays as it is."""
    if isinstance(given, type | np.dtype) or type(given).__name__ == "dtype":
        return dtype_name(parse_dtype(given))
    if isinstance(given, np.generic):
        given = given.item()
    if isinstance(given, bytes):
        return given.decode()
    if isinstance(given, float) and not math.isfinite(given):
        return {"float": str(given)}
    if isinstance(given, list | tuple | range):
        return list(map(encode_value, given))
    return _encode_array(as_array("The value", given)) if hasattr(given, "__array__") else given


def decode_value(stored: Any) -> Any:
    """Reverse `encode_value`."""
    if isinstance(stored, list):
        return list(map(decode_value, stored))
    if not isinstance(stored, dict):
        return stored
    with explain_errors(f"{stored!r:.60} is no stored number or array", "Pass a number, a text, a list or an array."):
        if stored.keys() == {"float"}:
            return float(stored["float"])
        dtype = parse_dtype(stored["dtype"]).numpy()
        if "base64" in stored:
            return np.frombuffer(base64.b64decode(stored["base64"], validate=True), dtype).reshape(stored["shape"])
        return np.array(decode_value(stored["values"]), dtype).reshape(stored["shape"])


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    if array.nbytes > MAX_ARRAY_BYTES:
        raise Error(
            f"This array has {format_bytes(array.nbytes)}, and a recipe stores at most {format_bytes(MAX_ARRAY_BYTES)} "
            "for one. Compute it in a surgery of your own, with @S.define and draft.set_weight."
        )
    is_text = array.dtype.kind in "OSU"
    header = {"dtype": "string" if is_text else dtype_name(parse_dtype(array.dtype.name)), "shape": list(array.shape)}
    if is_text or (array.size <= _MAX_LISTED_VALUES and array.dtype.kind in "biuf"):
        return {**header, "values": encode_value(array.ravel().tolist())}
    return {**header, "base64": base64.b64encode(array.astype(array.dtype.newbyteorder("=")).tobytes()).decode()}


StoredValue = Annotated[Any, StoredAs(encode_value)]
DTypesByName = Annotated[dict[str, str], StoredAs(encode_dtypes)]
