"""How a decoder that computes logits for one position picks that position."""

from __future__ import annotations

import onnx_ir as ir

LAST_REAL_TOKEN = "nbtools.last_real_token"
"""Metadata key of the node that takes each row's hidden state at its last unmasked position."""


def find_last_token_gather(graph: ir.Graph) -> ir.Node | None:
    """`None` if the graph gives every position, or the last one whether or not it is padding."""
    return next((node for node in graph if LAST_REAL_TOKEN in node.metadata_props), None)
