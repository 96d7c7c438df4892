"""Weights in blocks of 4 or 8 bits, as `MatMulNBits` and `GatherBlockQuantized` read them.

A tied embedding reads the same stored tensors as the LM head.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.compat.onnxruntime_tools import import_ort_tool
from nbtools.surgery.builder import FLOAT
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.quantization.rounding import BlockGrid, QuantizedMatrix, round_to_nearest
from nbtools.surgery.quantization.weight_uses import Initializers, WeightUse

# The values of `MatMulNBits`'s attribute `accuracy_level`.
_FLOAT_COMPUTE, _INT8_COMPUTE = 0, 4


@dataclass(frozen=True)
class BlockFormat:
    """Weights for `MatMulNBits`, with a scale for each block along the input channels.

    Compact scales are stored as uint8, with a divisor for each output channel. ONNX Runtime folds the `Cast` and the
    `Div` that restore them as it loads the graph, so the kernels are the same.
    """

    bits: int
    block_size: int
    int8_compute: bool
    compact_scales: bool = False

    @property
    def grid(self) -> BlockGrid:
        return BlockGrid(self.bits, self.block_size, self.compact_scales)

    def pack(self, use: WeightUse) -> dict[str, np.ndarray]:
        if self.compact_scales:
            return self.lay_out(round_to_nearest(use.matrix, self.grid), use.array.dtype)
        # Recipes of format 1 were rounded by this routine, and have to give the same bits.
        quantizers = import_ort_tool("quantization.matmul_nbits_quantizer")
        config = quantizers.DefaultWeightOnlyQuantConfig(block_size=self.block_size, bits=self.bits)
        arrays = quantizers.DefaultWeightOnlyQuantizer(config).qbits_block_quant(np.ascontiguousarray(use.matrix))
        return dict(zip((f"q{self.bits}", "scales", "zero_points"), arrays, strict=True))

    def lay_out(self, slices: Iterable[QuantizedMatrix], dtype: np.dtype) -> dict[str, np.ndarray]:
        """Join slices of output channels into the arrays to store. `dtype` is that of the weight."""
        pieces = [self._lay_out_slice(each, dtype) for each in slices]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def write_product(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        depth, width = use.matrix.shape
        level = _INT8_COMPUTE if self.int8_compute else _FLOAT_COMPUTE
        attributes = {"K": depth, "N": width, "accuracy_level": level, **self._attributes}
        blocks, *others = self._write_operands(draft, use, initializers)
        if self.compact_scales:
            # ONNX Runtime prepacks constant blocks wrongly if their scales are not constant, as with its optimizations
            # off. Behind an Identity, the blocks become constant only when the scales do.
            blocks = draft.builder.op("Identity", blocks, at=use.node)
        return draft.builder.op("MatMulNBits", use.operand, blocks, *others, at=use.node, **attributes)

    def write_lookup(self, draft: Draft, use: WeightUse, initializers: Initializers) -> ir.Value:
        op = partial(draft.builder.op, at=use.node)
        blocks, scales, *zero_points = self._write_operands(draft, use, initializers)
        width = use.array.shape[1]
        count = -(-width // self.block_size)
        if self.bits == 4 and count % 2:
            # Two zero points share a byte. Before 1.27, ONNX Runtime misreads rows that end in half of one.
            count += 1
            blocks = op("Pad", blocks, draft.constant("one_more_block", [0, 0, 0, 0, 1, 0]))
            scales = op("Pad", scales, draft.constant("one_more_scale", [0, 0, 0, 1]))
        table = op("Reshape", blocks, draft.constant("whole_rows", [0, -1]))
        rows = op("GatherBlockQuantized", table, use.operand, scales, *zero_points, **self._attributes)
        if width == count * self.block_size:
            return rows
        bounds = [draft.constant("unpadded", [bound]) for bound in (0, width, -1)]
        return op("Slice", rows, *bounds)

    def _lay_out_slice(self, matrix: QuantizedMatrix, dtype: np.dtype) -> dict[str, np.ndarray]:
        blocks = matrix.integers.T.reshape(-1, len(matrix.scales), self.block_size)
        arrays = {f"q{self.bits}": self._pack_bits(blocks)}
        if matrix.divisors is None:
            arrays["scales"] = matrix.scales.T.astype(dtype)
        else:
            arrays["scales"] = np.rint(matrix.scales * matrix.divisors).T.astype(np.uint8)
            arrays["scale_divisors"] = matrix.divisors[:, None]
        if not self.grid.is_symmetric:
            arrays["zero_points"] = self._pack_bits(matrix.zero_points.T)
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    def _pack_bits(self, integers: np.ndarray) -> np.ndarray:
        """At 4 bits, put each pair along the last axis into one byte, the first in its low half."""
        if self.bits == 8:
            return integers
        packed = integers[..., ::2].copy()
        packed[..., : integers.shape[-1] // 2] |= integers[..., 1::2] << 4
        return packed

    def _write_operands(self, draft: Draft, use: WeightUse, initializers: Initializers) -> list[ir.Value]:
        """Return the blocks, the scales in the weight's type and, if there are any, the zero points."""
        op = partial(draft.builder.op, at=use.node)
        operands = dict(initializers)
        if divisors := operands.pop("scale_divisors", None):
            operands["scales"] = op("Div", op("Cast", operands["scales"], to=FLOAT), divisors)
            if use.array.dtype != np.float32:
                operands["scales"] = op("Cast", operands["scales"], to=ir.DataType.FLOAT16)
        return list(operands.values())

    @property
    def _attributes(self) -> dict[str, Any]:
        return {"domain": MICROSOFT, "bits": self.bits, "block_size": self.block_size}


HIGH_PRECISION = BlockFormat(bits=8, block_size=16, int8_compute=True)
"""The most accurate format that is still fast."""
