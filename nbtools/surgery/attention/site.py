"""A description of one attention that does not depend on which operators compute it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from nbtools.surgery.attention.nodes import AttentionBuilder
from nbtools.surgery.attention.operands import Operand
from nbtools.surgery.attention.rotary import Rotary

MULTI_HEAD = "MultiHeadAttention"
GROUP_QUERY = "GroupQueryAttention"
MASKED = "DecoderMaskedMultiHeadAttention"
MASKED_SELF = "DecoderMaskedSelfAttention"
NEEDS_GROUP_QUERY = "it has attention sinks, which only GroupQueryAttention can do"


class UnsupportedAttention(Exception):
    """An attention cannot be read or rewritten. The message is the reason, worded for a `Skip`."""


@dataclass(frozen=True)
class SiteCache:
    """One layer's KV cache in the graph: the past inputs and the present outputs, each as (key, value)."""

    past: tuple[ir.Value, ir.Value]
    present: tuple[ir.Value, ir.Value]


@dataclass(frozen=True)
class Site:
    """One attention: `softmax(scale * query @ key.T + bias) @ value`.

    With a KV cache, `key` and `value` are those of the new tokens only.
    """

    node: ir.Node
    """The attention operator, or the `Softmax` of an unfused attention."""
    query: Operand
    key: Operand
    value: Operand
    result: Operand
    scale: float
    bias: ir.Value | None = None
    """Of shape (batch or 1, heads or 1, queries, keys), and finite: a masked key has the type's lowest number."""
    is_causal: bool = False
    """Whether the kernel masks later keys by itself, in addition to `bias`."""
    window: int | None = None
    """The size of the sliding window that the kernel applies by itself."""
    rotary: Rotary | None = None
    """A rotary embedding that has yet to be applied to `query` and `key`."""
    cache: SiteCache | None = None
    softcap: float = 0.0
    """If set, the scores become `softcap * tanh(scores / softcap)` before the bias is added."""
    sinks: ir.Value | None = None
    """One more score for each head, which takes part in the softmax and has no value, as in gpt-oss."""

    @property
    def is_fused(self) -> bool:
        """Whether it is one of ONNX Runtime's own attention operators."""
        return bool(self.node.domain)

    @property
    def dtype(self) -> ir.DataType:
        return self.query.value.dtype or ir.DataType.FLOAT

    @property
    def scaling(self) -> dict[str, float]:
        """The scale and the soft cap as node attributes, which have the same names in all kernels."""
        return {"scale": self.scale, **({"softcap": self.softcap} if self.softcap else {})}

    def rotated(self, nodes: AttentionBuilder) -> Site:
        """Apply the rotary embedding in separate nodes, for a kernel that cannot do it, and return the new site."""
        if self.rotary is None:
            return self
        query, key = (self.rotary.apply(each, nodes, self.node) for each in (self.query, self.key))
        return replace(self, query=query, key=key, rotary=None)
