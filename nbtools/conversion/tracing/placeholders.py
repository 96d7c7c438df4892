"""Placeholders: single nodes that stand for a computation which cannot be traced, until the clean-up writes it out.

They are also what lets a block be copied, which a node with a subgraph or with weights of its own cannot be.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir
import torch

DOMAIN = "nbtools"


def trace_placeholder(
    op_type: str, inputs: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], **attributes: int
) -> Sequence[torch.Tensor]:
    """Add a placeholder to the running trace. Its outputs have these `shapes`, and the type of the first input."""
    dtypes = [inputs[0].dtype] * len(shapes)
    outputs: Sequence[torch.Tensor] = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op_type}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
    )
    return outputs


def find_placeholders(graph: ir.Graph, op_types: Collection[str]) -> list[ir.Node]:
    return [node for node in graph if node.domain == DOMAIN and node.op_type in op_types]
