"""Weights in blocks of 4 or 8 bits, as `MatMulNBits` and `GatherBlockQuantized` read them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.compat.onnxruntime_tools import import_ort_tool
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.quantization.weight_uses import Initializers, WeightUse

# The values of `MatMulNBits`'s attribute `accuracy_level`.
_FLOAT_COMPUTE, _INT8_COMPUTE = 0, 4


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


HIGH_PRECISION = BlockFormat(bits=8, block_size=16, int8_compute=True)
"""The most accurate format that is still fast."""
