"""The `quantize_weights` surgery."""

from __future__ import annotations

from typing import Literal

from nbtools.surgery.definition import define_whole
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.block_format import HIGH_PRECISION, BlockFormat
from nbtools.surgery.quantization.selection import Paths, Selection
from nbtools.surgery.quantization.weight_uses import quantize_bundle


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
    quantize_bundle(editor, excluded, lambda node: HIGH_PRECISION if node in high_precision else default_format)
    if editor.matched and bits == 8 and not default_format.int8_compute:
        editor.notes.append(
            "Without int8_compute, the CPU kernel unpacks 8-bit weights on every call, and is slower than float32. "
            "For speed, use block_size=16 or int8_compute=True."
        )
