from __future__ import annotations

from typing import Literal

from nbtools.surgery.definition import define_whole
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.formats import FINE, Blocks
from nbtools.surgery.quantization.selection import Paths, Selection
from nbtools.surgery.quantization.weight_sites import quantize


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

    `bits` is the size of one weight. `block_size` is how many weights share a scale: fewer is more accurate, and
    larger on disk; by default 32 at 4 bits and 16 at 8. `exclude` takes module paths or patterns, such as "lm_head" or
    "*.mlp", to leave in floating point. `eight_bits` takes those to give 8 bits in blocks of 16, whatever the rest get.
    `int8_compute` also rounds the activations, block by block, which is much faster on a CPU; by default it is on,
    except for 8 bits in blocks above 16, where it would be the larger part of the error.
    """
    size = block_size or (32 if bits == 4 else 16)
    plain = Blocks(bits, size, (bits == 4 or size == 16) if int8_compute is None else int8_compute)
    finer = Selection("eight_bits", eight_bits, editor.bundle)
    excluded = Selection("exclude", exclude, editor.bundle)
    quantize(editor, excluded, lambda node: FINE if node in finer else plain)
    if editor.matched and bits == 8 and not plain.int8_compute:
        editor.notes.append(
            "Without int8_compute, the CPU kernel unpacks 8-bit weights on every call, and is slower than float32. "
            "For speed, use block_size=16 or int8_compute=True."
        )
