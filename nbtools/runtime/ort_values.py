"""Run a graph whose inputs or outputs have types that NumPy lacks, such as bfloat16, float8 and int4.

They are arrays of `ml_dtypes` on our side. ONNX Runtime converts none of those, so their bytes are copied.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort


def needs_ort_values(graph: ir.Graph) -> bool:
    """Tell whether an input or output of `graph` is a tensor of a type that NumPy lacks."""
    tensors = (value for value in (*graph.inputs, *graph.outputs) if isinstance(value.type, ir.TensorType))
    return any(value.dtype and not is_numpy_dtype(value.dtype.numpy()) for value in tensors)


def run_with_ort_values(
    session: ort.InferenceSession, outputs: Sequence[str], feeds: Mapping[str, Any], options: ort.RunOptions | None
) -> list[Any]:
    """Do what `session.run` does, for tensors of any numeric type."""
    values = {name: _to_ort_value(each) for name, each in feeds.items()}
    native = {f"tensor({each.name.lower()})" for each in ir.DataType if each and is_numpy_dtype(each.numpy())}
    if all(each.type in native or not each.type.startswith("tensor") for each in session.get_outputs()):
        return list(session.run(outputs, values, options))
    return list(map(_to_array, session.run_with_ort_values(outputs, values, options)))


def is_numpy_dtype(dtype: np.dtype) -> bool:
    """Tell whether NumPy itself has this type, and not `ml_dtypes`."""
    return dtype.isbuiltin != 2


def _to_ort_value(feed: Any) -> Any:
    if not isinstance(feed, np.ndarray) or feed.dtype == object:
        return feed
    if is_numpy_dtype(feed.dtype):
        return ort.OrtValue.ortvalue_from_numpy(feed)
    tensor = ir.Tensor(feed)
    value = ort.OrtValue.ortvalue_from_shape_and_type(feed.shape, tensor.dtype.value)
    if data := tensor.tobytes():
        if len(data) != value.tensor_size_in_bytes():
            raise ValueError(f"its tensors of {feed.dtype} are not packed as ONNX specifies")
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _to_array(value: ort.OrtValue) -> np.ndarray:
    if not value.is_tensor():
        raise ValueError(f"it cannot return a {value.data_type()} together with a type that NumPy lacks")
    dtype = ir.DataType(value.element_type())
    if is_numpy_dtype(dtype.numpy()):
        return np.asarray(value.numpy())
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return ir.serde.TensorProtoTensor(onnx.TensorProto(data_type=dtype, dims=value.shape(), raw_data=data)).numpy()
