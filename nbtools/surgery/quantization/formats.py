"""The two ways to store a quantized weight. In both, a tied embedding reads the same bytes as its logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.compat.onnxruntime_tools import tool
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.quantization.weight_sites import Site, Stored

_FLOAT = ir.DataType.FLOAT
_FLOAT_COMPUTE, _INT8_COMPUTE = 0, 4


@dataclass(frozen=True)
class Integers:
    """int8 weights for `MatMulInteger`, whose activations get one scale for the whole tensor as it runs."""

    per_channel: bool
    reduce_range: bool

    def pack(self, site: Site) -> dict[str, np.ndarray]:
        utilities, kind = tool("quantization.quant_utils"), ir.DataType.INT8.value
        _, greatest = utilities.get_qmin_qmax_for_qType(kind, self.reduce_range, symmetric=True)
        axis = int(site.is_transposed) if self.per_channel else None
        peaks = np.abs(site.stored).max(axis=axis, keepdims=True).astype(np.float32)
        scales = np.where(peaks > np.finfo(np.float32).tiny, peaks / np.float32(greatest), np.float32(1))
        integers = utilities.quantize_nparray(kind, site.stored, scales, 0)
        return {"int8": np.ascontiguousarray(integers), "scales": scales.reshape(-1 if self.per_channel else ())}

    def product(self, draft: Draft, site: Site, stored: Stored) -> ir.Value:
        weight, x = stored["int8"], site.operand
        if site.is_transposed:
            weight = _add(draft, site, "Transpose", weight, perm=[1, 0])
        if site.stored.dtype != np.float32:
            x = _add(draft, site, "Cast", x, to=_FLOAT)
        integers, scale, zero = draft.add("DynamicQuantizeLinear", [x], beside=site.node, outputs=3).outputs
        sums = _add(draft, site, "MatMulInteger", integers, weight, zero)
        return _scaled(draft, site, sums, _add(draft, site, "Mul", scale, stored["scales"]))

    def lookup(self, draft: Draft, site: Site, stored: Stored) -> ir.Value:
        scales = stored["scales"]
        if self.per_channel:
            column = _add(draft, site, "Reshape", scales, draft.constant("one_column", [-1, 1]))
            scales = _add(draft, site, "Gather", column, site.operand)
        return _scaled(draft, site, _add(draft, site, "Gather", stored["int8"], site.operand), scales)


@dataclass(frozen=True)
class Blocks:
    """Weights for `MatMulNBits`, with a scale and a zero point for each block along the inputs."""

    bits: int
    block_size: int
    int8_compute: bool

    def pack(self, site: Site) -> dict[str, np.ndarray]:
        quantizers = tool("quantization.matmul_nbits_quantizer")
        config = quantizers.DefaultWeightOnlyQuantConfig(block_size=self.block_size, bits=self.bits)
        matrix = np.ascontiguousarray(site.stored.T if site.is_transposed else site.stored)
        arrays = quantizers.DefaultWeightOnlyQuantizer(config).qbits_block_quant(matrix)
        return dict(zip((f"q{self.bits}", "scales", "zero_points"), arrays, strict=True))

    def product(self, draft: Draft, site: Site, stored: Stored) -> ir.Value:
        depth, width = site.stored.shape[:: -1 if site.is_transposed else 1]
        level = _INT8_COMPUTE if self.int8_compute else _FLOAT_COMPUTE
        attributes = {"K": depth, "N": width, "accuracy_level": level, **self._attributes}
        return _add(draft, site, "MatMulNBits", site.operand, *stored.values(), **attributes)

    def lookup(self, draft: Draft, site: Site, stored: Stored) -> ir.Value:
        blocks, *scaling = stored.values()
        table = _add(draft, site, "Reshape", blocks, draft.constant("whole_rows", [0, -1]))
        rows = _add(draft, site, "GatherBlockQuantized", table, site.operand, *scaling, **self._attributes)
        if (width := site.stored.shape[1]) % self.block_size == 0:
            return rows
        bounds = [draft.constant("unpadded", [bound]) for bound in (0, width, -1)]
        return _add(draft, site, "Slice", rows, *bounds)

    @property
    def _attributes(self) -> dict[str, Any]:
        return {"domain": MICROSOFT, "bits": self.bits, "block_size": self.block_size}


FINE = Blocks(bits=8, block_size=16, int8_compute=True)
"""The most accurate form that is still fast."""


def _add(draft: Draft, site: Site, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    return draft.add(op_type, inputs, beside=site.node, **attributes).outputs[0]


def _scaled(draft: Draft, site: Site, integers: ir.Value, scales: ir.Value) -> ir.Value:
    """Back in the weight's own type."""
    result = _add(draft, site, "Mul", _add(draft, site, "Cast", integers, to=_FLOAT), scales)
    return result if site.stored.dtype == np.float32 else _add(draft, site, "Cast", result, to=ir.DataType.FLOAT16)
