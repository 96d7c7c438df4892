"""The `quantize_dynamic` and `quantize_weights` surgeries, and the weight format of each.

In both formats, a tied embedding reads the same stored tensor as the LM head.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from nbtools.compat.onnxruntime_tools import import_ort_tool
from nbtools.surgery.builder import FLOAT
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.selection import Paths, Selection
from nbtools.surgery.quantization.weight_uses import Initializers, WeightUse, quantize_bundle

# The values of `MatMulNBits`'s attribute `accuracy_level`.
_FLOAT_COMPUTE, _INT8_COMPUTE = 0, 4


@define_whole("lossy")
def quantize_dynamic(
    editor: BundleEditor,
    exclude: Paths = None,
    blockwise: Paths = None,
    per_channel: bool = True,
    reduce_range: bool = True,
) -> None:
    """Store the matrices and embeddings as int8, and multiply in integers.

    The weights shrink to a quarter. The activations are quantized as the graph runs, with one scale for the whole
    tensor, so a few outliers can drown the rest, and a row's result depends on the other rows of its batch.
    If parity then reports damage, `step.blame()` finds the most sensitive modules.

    Args:
        exclude: Module paths or patterns, such as `"lm_head"` or `"*.mlp"`, to leave in floating point.
        blockwise: Module paths or patterns to give a higher precision for a few more bytes: 8 bits, with a scale for
            each block of 16 weights and activations.
        per_channel: Give each output channel its own weight scale.
        reduce_range: Keep the weights to 7 bits. Without this, the sums can saturate on a CPU that lacks VNNI.
    """
    default_format = Int8Format(per_channel, reduce_range)
    high_precision = Selection("blockwise", blockwise, editor.bundle)
    excluded = Selection("exclude", exclude, editor.bundle)
    quantize_bundle(editor, excluded, lambda node: _HIGH_PRECISION if node in high_precision else default_format)


@define_whole("lossy")
def quantize_weights(
    editor: BundleEditor,
    bits: Literal[4, 8] = 4,
    block_size: Literal[16, 32, 64, 128, 256] | None = None,
    exclude: Paths = None,
    eight_bits: Paths = None,
    int8_compute: bool | None = None,
) -> None:
    """Store the matrices and embeddings in 4 or 8 bits, with a scale for each small block.

    A product becomes `MatMulNBits` and an embedding `GatherBlockQuantized`. A tied weight stays one tensor that both
    read. Generation is bound by how fast the weights can be read, so fewer bytes also mean more tokens a second.

    Args:
        bits: The size of one weight.
        block_size: How many weights share a scale. Fewer is more accurate, and larger on disk. By default, 32 at 4 bits
            and 16 at 8 bits.
        exclude: Module paths or patterns, such as `"lm_head"` or `"*.mlp"`, to leave in floating point.
        eight_bits: Module paths or patterns to store in 8 bits with blocks of 16, whatever the rest get.
        int8_compute: Also quantize the activations, block by block, which is much faster on a CPU. By default it is on,
            except for 8 bits in blocks above 16, where it would cause most of the error.
    """
    size = block_size or (32 if bits == 4 else 16)
    default_format = BlockFormat(bits, size, (bits == 4 or size == 16) if int8_compute is None else int8_compute)
    high_precision = Selection("eight_bits", eight_bits, editor.bundle)
    excluded = Selection("exclude", exclude, editor.bundle)
    quantize_bundle(editor, excluded, lambda node: _HIGH_PRECISION if node in high_precision else default_format)
    if editor.matched and bits == 8 and not default_format.int8_compute:
        editor.notes.append(
            "Without int8_compute, the CPU kernel unpacks 8-bit weights on every call, and is slower than float32. "
            "For speed, use block_size=16 or int8_compute=True."
        )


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
        abs_max = np.abs(use.array).max(axis=axis, keepdims=True).astype(np.float32)
        scales = np.where(abs_max > np.finfo(np.float32).tiny, abs_max / np.float32(qmax), np.float32(1))
        integers = quant_utils.quantize_nparray(dtype, use.array, scales, 0)
        return {"int8": np.ascontiguousarray(integers), "scales": scales.reshape(-1 if self.per_channel else ())}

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


@dataclass(frozen=True)
class BlockFormat:
    """Weights for `MatMulNBits`, with a scale and a zero point for each block along the input channels."""

    bits: int
    block_size: int
    int8_compute: bool

    def pack(self, use: WeightUse) -> dict[str, np.ndarray]:
        quantizers = import_ort_tool("quantization.matmul_nbits_quantizer")
        config = quantizers.DefaultWeightOnlyQuantConfig(block_size=self.block_size, bits=self.bits)
        matrix = np.ascontiguousarray(use.array.T if use.is_transposed else use.array)
        arrays = quantizers.DefaultWeightOnlyQuantizer(config).qbits_block_quant(matrix)
        return dict(zip((f"q{self.bits}", "scales", "zero_points"), arrays, strict=True))

    def write_product(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        op = partial(draft.builder.op, at=use.node)
        depth, width = use.array.shape[:: -1 if use.is_transposed else 1]
        level = _INT8_COMPUTE if self.int8_compute else _FLOAT_COMPUTE
        attributes = {"K": depth, "N": width, "accuracy_level": level, **self._attributes}
        return op("MatMulNBits", use.operand, *initializers.values(), **attributes)

    def write_lookup(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        op = partial(draft.builder.op, at=use.node)
        blocks, scales, zero_points = initializers.values()
        width = use.array.shape[1]
        count = -(-width // self.block_size)
        if self.bits == 4 and count % 2:
            # Two zero points share a byte. Before 1.27, ONNX Runtime misreads rows that end in half of one.
            count += 1
            blocks = op("Pad", blocks, draft.constant("one_more_block", [0, 0, 0, 0, 1, 0]))
            scales = op("Pad", scales, draft.constant("one_more_scale", [0, 0, 0, 1]))
        table = op("Reshape", blocks, draft.constant("whole_rows", [0, -1]))
        rows = op("GatherBlockQuantized", table, use.operand, scales, zero_points, **self._attributes)
        if width == count * self.block_size:
            return rows
        bounds = [draft.constant("unpadded", [bound]) for bound in (0, width, -1)]
        return op("Slice", rows, *bounds)

    @property
    def _attributes(self) -> dict[str, Any]:
        return {"domain": MICROSOFT, "bits": self.bits, "block_size": self.block_size}


_HIGH_PRECISION = BlockFormat(bits=8, block_size=16, int8_compute=True)
"""The most accurate format that is still fast."""


def _dequantize(draft: Draft, use: WeightUse, integers: ir.Value, scales: ir.Value) -> ir.Value:
    """Multiply `integers` by `scales`, and return the result in the weight's original type."""
    op = partial(draft.builder.op, at=use.node)
    result = op("Mul", op("Cast", integers, to=FLOAT), scales)
    return result if use.array.dtype == np.float32 else op("Cast", result, to=ir.DataType.FLOAT16)
