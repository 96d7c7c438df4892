"""One attention, apart from the way in which a graph spells it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from nbtools.surgery.attention.nodes import Nodes
from nbtools.surgery.attention.operands import Operand
from nbtools.surgery.attention.rotary import Rotary

MULTI_HEAD = "MultiHeadAttention"
GROUP_QUERY = "GroupQueryAttention"
MASKED = "DecoderMaskedMultiHeadAttention"
MASKED_SELF = "DecoderMaskedSelfAttention"


class Unfit(Exception):
    """Why an attention cannot be read or rewritten, as the reason of a skip."""


@dataclass(frozen=True)
class Cache:
    past: tuple[ir.Value, ir.Value]
    present: tuple[ir.Value, ir.Value]


@dataclass(frozen=True)
class Site:
    """`softmax(scale * query @ key.T + bias) @ value`. With a cache, `key` and `value` are those of the new tokens."""

    node: ir.Node
    """The kernel, or the softmax."""
    query: Operand
    key: Operand
    value: Operand
    result: Operand
    scale: float
    bias: ir.Value | None = None
    """Of shape (batch or 1, heads or 1, queries, keys), and finite: a hidden key has the lowest number."""
    is_causal: bool = False
    """Whether the kernel hides later keys by itself, whatever `bias` says."""
    window: int | None = None
    rotary: Rotary | None = None
    """Still to be applied to `query` and `key`."""
    cache: Cache | None = None
    softcap: float = 0.0
    """If set, the scores become `softcap * tanh(scores / softcap)` before the bias is added."""

    @property
    def is_fused(self) -> bool:
        return bool(self.node.domain)

    @property
    def dtype(self) -> ir.DataType:
        return self.query.value.dtype or ir.DataType.FLOAT

    @property
    def scaling(self) -> dict[str, float]:
        """The attributes for it, which the kernels name alike."""
        return {"scale": self.scale, **({"softcap": self.softcap} if self.softcap else {})}

    def rotated(self, nodes: Nodes) -> Site:
        """With the rotary embedding as nodes of its own, for a kernel that has none."""
        if self.rotary is None:
            return self
        query, key = (self.rotary.applied(each, nodes, self.node) for each in (self.query, self.key))
        return replace(self, query=query, key=key, rotary=None)
