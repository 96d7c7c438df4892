from __future__ import annotations

from nbtools.surgery.definition import define_whole
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.formats import FINE, Integers
from nbtools.surgery.quantization.selection import Paths, Selection
from nbtools.surgery.quantization.weight_sites import quantize


@define_whole("lossy")
def quantize_dynamic(
    editor: BundleEditor,
    exclude: Paths = None,
    blockwise: Paths = None,
    per_channel: bool = True,
    reduce_range: bool = True,
) -> None:
    """Store the matrices and embeddings as int8, and multiply in integers.

    The weights shrink to a quarter. The activations are rounded as the graph runs, with one scale for the whole
    tensor, so a few large entries can drown the rest, and a row's result depends on the other rows of its batch.
    If parity then reports damage, `step.blame()` finds the modules that do it.

    `exclude` takes module paths or patterns, such as "lm_head" or "*.mlp", to leave in floating point. `blockwise`
    takes those to give a higher precision for a few more bytes: 8 bits, with a scale for each block of 16
    weights and activations. `per_channel` gives each output its own weight scale. `reduce_range` keeps the weights to
    7 bits, without which the sums can saturate on a CPU that lacks VNNI.
    """
    finer, plain = Selection("blockwise", blockwise, editor.bundle), Integers(per_channel, reduce_range)
    excluded = Selection("exclude", exclude, editor.bundle)
    quantize(editor, excluded, lambda node: FINE if node in finer else plain)
