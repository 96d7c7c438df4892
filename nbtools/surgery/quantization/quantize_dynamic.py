"""The `quantize_dynamic` surgery and its weight format. A tied embedding reads the same tensor as the LM head."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.compat.onnxruntime_tools import import_ort_tool
from nbtools.surgery.builder import FLOAT
from nbtools.surgery.definition import Surgery, define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.parameters import Calibration
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.block_format import HIGH_PRECISION
from nbtools.surgery.quantization.selection import Paths, Selection
from nbtools.surgery.quantization.sensitive_layers import find_sensitive_layers
from nbtools.surgery.quantization.weight_uses import Initializers, WeightUse, quantize_bundle

# Rounding makes several float copies of what it is given.
_ROWS_AT_ONCE = 128


@define_whole("lossy")
def quantize_dynamic(
    editor: BundleEditor,
    exclude: Paths = None,
    blockwise: Paths = None,
    per_channel: bool = True,
    reduce_range: bool = True,
    calibration: Calibration = None,
) -> None:
    """Store the matrices and embeddings as int8, and multiply in integers.

    The weights shrink to a quarter. The activations are quantized as the graph runs, with one scale for the whole
    tensor, so a few outliers can drown the rest, and a row's result depends on the other rows of its batch.

    Unless `exclude` or `blockwise` is given, this first runs the model on samples. The layers that int8 would harm, and
    the one that writes the logits, become `blockwise`, and the step's notes name them.

    Args:
        exclude: Module paths or patterns, such as `"lm_head"` or `"*.mlp"`, to leave in floating point. `[]`
            gives every layer plain int8.
        blockwise: Module paths or patterns to give a higher precision for a few more bytes: 8 bits, with a scale for
            each block of 16 weights and activations.
        per_channel: Give each output channel its own weight scale.
        reduce_range: Keep the weights to 7 bits. Without this, the sums can saturate on a CPU that lacks VNNI.
        calibration: Examples of what the model will get, on which to find the sensitive layers. By default, built-in
            samples.
    """
    if exclude is None and blockwise is None:
        sensitive = find_sensitive_layers(editor.bundle, calibration, per_channel, reduce_range)
        blockwise = sensitive.modules
        editor.notes += sensitive.notes
    elif calibration is not None:
        raise Error("calibration= chooses the layers to spare, and exclude= or blockwise= names them. Pass only one.")
    default_format = Int8Format(per_channel, reduce_range)
    high_precision = Selection("blockwise", blockwise, editor.bundle)
    excluded = Selection("exclude", exclude, editor.bundle)
    quantize_bundle(editor, excluded, lambda node: HIGH_PRECISION if node in high_precision else default_format)


def pin_sensitive_layers(surgery: Surgery, bundle: Bundle) -> Surgery:
    """Spell out the layers that a `quantize_dynamic` chooses by itself, since naming any turns that choice off."""
    given = surgery.parameters
    if surgery.definition is not quantize_dynamic or any(
        given.get(name) is not None for name in ("exclude", "blockwise")
    ):
        return surgery
    switches = given.get("per_channel", True), given.get("reduce_range", True)
    modules = find_sensitive_layers(bundle, surgery.calibration, *switches).modules
    return surgery.with_parameters(calibration=None, **({"blockwise": modules} if modules else {"exclude": []}))


@dataclass(frozen=True)
class Int8Format:
    """int8 weights for `MatMulInteger`. The activations get one scale for the whole tensor at run time."""

    per_channel: bool
    reduce_range: bool

    def pack(self, use: WeightUse) -> dict[str, np.ndarray]:
        quant_utils = import_ort_tool("quantization.quant_utils")
        dtype = ir.DataType.INT8.value
        _, qmax = quant_utils.get_qmin_qmax_for_qType(dtype, self.reduce_range, symmetric=True)
        axis = int(use.is_transposed) if self.per_channel else None
        abs_max = np.maximum(use.array.max(axis, keepdims=True), -use.array.min(axis, keepdims=True)).astype(np.float32)
        scales = np.where(abs_max > np.finfo(np.float32).tiny, abs_max / np.float32(qmax), np.float32(1))
        integers, each_scale = np.empty(use.array.shape, np.int8), np.broadcast_to(scales, use.array.shape)
        for start in range(0, len(integers), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            integers[rows] = quant_utils.quantize_nparray(dtype, use.array[rows], each_scale[rows], 0)
        return {"int8": integers, "scales": scales.reshape(-1 if self.per_channel else ())}

    def write_product(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        op = partial(draft.builder.op, at=use.node)
        weight, x = initializers["int8"], use.operand
        if use.is_transposed:
            weight = op("Transpose", weight, perm=[1, 0])
        if use.array.dtype != np.float32:
            x = op("Cast", x, to=FLOAT)
        integers, scale, zero = draft.add("DynamicQuantizeLinear", [x], beside=use.node, outputs=3).outputs
        sums = op("MatMulInteger", integers, weight, zero)
        return _dequantize(draft, use, sums, op("Mul", scale, initializers["scales"]))

    def write_lookup(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        op = partial(draft.builder.op, at=use.node)
        scales = initializers["scales"]
        if self.per_channel:
            column = op("Reshape", scales, draft.constant("one_column", [-1, 1]))
            scales = op("Gather", column, use.operand)
        return _dequantize(draft, use, op("Gather", initializers["int8"], use.operand), scales)


def _dequantize(draft: Draft, use: WeightUse, integers: ir.Value, scales: ir.Value) -> ir.Value:
    """Multiply `integers` by `scales`, and return the result in the weight's original type."""
    op = partial(draft.builder.op, at=use.node)
    result = op("Mul", op("Cast", integers, to=FLOAT), scales)
    return result if use.array.dtype == np.float32 else op("Cast", result, to=ir.DataType.FLOAT16)
