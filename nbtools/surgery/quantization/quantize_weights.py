"""The `quantize_weights` surgery."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.values import name_of
from nbtools.runtime.calibration import CalibrationSet
from nbtools.surgery.definition import define_whole
from nbtools.surgery.parameters import Calibration
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.block_format import HIGH_PRECISION, BlockFormat
from nbtools.surgery.quantization.covariances import Operands, measure_covariances
from nbtools.surgery.quantization.gptq import Hessian, round_with_gptq
from nbtools.surgery.quantization.reuse import compute_once, prepare_calibration
from nbtools.surgery.quantization.selection import Paths, Selection, get_module_label
from nbtools.surgery.quantization.weight_uses import (
    PackedWeights,
    SharedWeight,
    list_shared_weights,
    quantize_bundle,
    require_quantized_operators,
)


@define_whole("lossy")
def quantize_weights(
    editor: BundleEditor,
    bits: Literal[4, 8] | None = None,
    block_size: Literal[16, 32, 64, 128, 256] | None = None,
    exclude: Paths = None,
    eight_bits: Paths = None,
    int8_compute: bool | None = None,
    calibration: Calibration = None,
    method: Literal["rtn", "gptq"] | None = None,
    compact_scales: bool = True,
    hold_out: bool = False,
) -> None:
    """Store the matrices and embeddings in 8 or 4 bits, with a scale for each small block.

    A product becomes `MatMulNBits` and an embedding `GatherBlockQuantized`. A tied weight stays one tensor that both
    read. Generation is bound by how fast the weights can be read, so fewer bytes also mean more tokens a second.
    8 bits are safe for almost any model. 4 bits need `calibration`, and often some modules in 8 bits: `s.quantize`
    finds those.

    Args:
        bits: The size of one weight. By default 8, or 4 if `eight_bits` is given.
        block_size: How many weights share a scale. Fewer is more accurate, and larger on disk. By default, 32 at 4 bits
            and 16 at 8 bits.
        exclude: Module paths or patterns, such as `"lm_head"` or `"*.mlp"`, to leave in floating point.
        eight_bits: Module paths or patterns to round to 8 bits with blocks of 16, whatever the rest get.
        int8_compute: Also quantize the activations, block by block, which is much faster on a CPU. By default it is on,
            except for 8 bits in blocks above 16, where it would cause most of the error.
        calibration: Examples of what the model will get, on whose activations GPTQ compensates the rounding errors.
        method: `"rtn"` rounds each weight to the nearest value. `"gptq"` is the default with `calibration`. Without
            data, a decoder then calibrates on text that it generates, and another model on built-in samples.
        compact_scales: Store the scales in 8 bits, which ONNX Runtime widens as it loads. Turn it off for a program
            that needs them as floats in the file.
        hold_out: Leave every fifth example unused, as `s.quantize` does to check its result on them.
    """
    if method == "rtn" and calibration is not None:
        raise Error("method='rtn' reads no calibration data. Leave one of the two out.")
    if hold_out and method != "gptq" and calibration is None:
        raise Error("hold_out is about the calibration data, and there is none. Pass calibration=, or leave it out.")
    chosen_bits = bits or (8 if eight_bits is None else 4)
    size = block_size or (32 if chosen_bits == 4 else 16)
    is_int8 = (chosen_bits == 4 or size == 16) if int8_compute is None else int8_compute
    default_format = BlockFormat(chosen_bits, size, is_int8, compact_scales)
    high_format = replace(HIGH_PRECISION, compact_scales=compact_scales)
    require_quantized_operators(editor)
    high_precision = Selection("eight_bits", eight_bits, editor.bundle)
    excluded = Selection("exclude", exclude, editor.bundle)

    def choose_format(node: ir.Node) -> BlockFormat:
        return high_format if node in high_precision else default_format

    uses_gptq = method == "gptq" or calibration is not None
    packed = compute_once("weights from GPTQ" if uses_gptq else "packed weights", PackedWeights)
    if uses_gptq:
        weights = list_shared_weights(
            editor.bundle, packed, lambda node: node not in excluded and choose_format(node) == default_format
        )
        prepare = partial(prepare_calibration, editor.bundle, calibration, hold_out)
        editor.notes += _pack_with_gptq(editor.bundle, weights, default_format, packed, prepare)
    quantize_bundle(editor, excluded, choose_format, packed)
    if editor.matched and bits is None and eight_bits is None:
        editor.notes.append(
            "By default every matrix gets 8 bits, since 4 bits harm most small models. "
            "s.quantize(max_kl=...) finds the modules that can take 4."
        )
    if editor.matched and chosen_bits == 8 and not is_int8:
        editor.notes.append(
            "Without int8_compute, the CPU kernel unpacks 8-bit weights on every call, and is slower than float32. "
            "For speed, use block_size=16 or int8_compute=True."
        )


def _pack_with_gptq(
    bundle: Bundle,
    weights: Sequence[SharedWeight],
    weight_format: BlockFormat,
    packed: PackedWeights,
    prepare: Callable[[], CalibrationSet],
) -> list[str]:
    """Put each weight's GPTQ result into `packed`, unless it is there already. Return the notes for the step."""
    by_operands: dict[Operands, list[SharedWeight]] = {}
    for weight in (each for each in weights if not packed.has(each.use, weight_format)):
        operands = frozenset((part, name_of(use.operand)) for part, use in weight.products if use.operand)
        by_operands.setdefault(operands, []).append(weight)
    if not by_operands:
        return packed.notes if weights else []
    calibration = prepare()
    sizes = {operands: len(readers[0].use.matrix) for operands, readers in by_operands.items()}
    unreached: list[str] = []
    for operands, covariance in measure_covariances(bundle, calibration, sizes):
        readers = by_operands[operands]
        if not covariance.rows:
            unreached += [get_module_label(each.use.node) for each in readers]
            continue
        hessian = Hessian.from_covariance(covariance.compute(), covariance.rows, any(each.is_tied for each in readers))
        for use in (each.use for each in readers):
            slices = round_with_gptq(use.matrix, weight_format.grid, hessian, f"GPTQ on {get_module_label(use.node)}")
            packed.put(use, weight_format, weight_format.lay_out(slices, use.array.dtype))
    packed.notes = [f"GPTQ compensated the rounding errors, calibrated on {calibration.description}."]
    if unreached:
        packed.notes.append(
            f"{format_count(len(unreached), 'weight')}, such as that of {unreached[0]}, got plain rounding: "
            "the data never reached them, or they are read inside a loop or a branch."
        )
    return packed.notes
