"""The `separate_norms` surgery."""

from __future__ import annotations

from nbtools.graph.values import dims_of
from nbtools.surgery.attention.nodes import get_producer, shaped
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft

# With a zero for a size, a reshape keeps that size.
_SAME_SHAPE = [0, 0, 0]


@define
def separate_norms(draft: Draft) -> None:
    """Keep ONNX Runtime from fusing a layer norm with the residual add before it.

    On loading, it turns the two into `SkipLayerNormalization`. On a CPU, that kernel takes five times as long in
    release 1.32 as `Add` and `LayerNormalization` together, which shows in a pass over many tokens. In 1.23 it is
    slightly faster than they are. A `Reshape` to the same shape between the two prevents the fusion, at no cost.
    """
    for norm in draft.nodes("LayerNormalization"):
        total = norm.inputs[0]
        if total is None or not get_producer(total, "Add"):
            draft.skip(norm, "no add comes right before it")
        elif len(dims := dims_of(total) or []) != len(_SAME_SHAPE):
            draft.skip(norm, "ONNX Runtime fuses only a norm of three axes")
        else:
            norm.replace_input_with(0, shaped(draft.builder.op("Reshape", total, _SAME_SHAPE, at=norm), total, dims))
            draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no LayerNormalization")
