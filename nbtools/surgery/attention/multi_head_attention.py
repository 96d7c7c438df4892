"""The `multi_head_attention` surgery."""

from __future__ import annotations

from nbtools.surgery.attention.kernels import write_multi_head
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.reading import find_attention_sites
from nbtools.surgery.attention.site import Site, UnsupportedAttention
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft


@define
def multi_head_attention(draft: Draft) -> None:
    """Replace each attention with ONNX Runtime's `MultiHeadAttention`, in encoders and decoders alike.

    The kernel takes queries, keys and values as the projections give them. It splits the heads, appends to the KV cache
    and merges the heads again, so the reshapes, transposes and `Concat`s around the attention are removed. It has no
    grouped heads: where several query heads share a key, the keys are copied, and `group_query_attention` does better.
    """
    nodes = Lengths(draft)
    for node, site in find_attention_sites(nodes):
        try:
            _rewrite(site, nodes)
        except UnsupportedAttention as error:
            draft.skip(node, str(error))
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no attention")


def _rewrite(site: Site | UnsupportedAttention, nodes: Lengths) -> None:
    if isinstance(site, UnsupportedAttention):
        raise site
    if site.is_fused:
        raise UnsupportedAttention(f"it is {site.node.op_type} already")
    write_multi_head(site, nodes)
    nodes.draft.done()
