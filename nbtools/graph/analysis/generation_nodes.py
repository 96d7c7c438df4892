"""Recognise the nodes that belong to generation: ONNX Runtime's search operators, and the last token's gather."""

from __future__ import annotations

import onnx_ir as ir

SEARCH_OPERATORS = ("BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling")
"""ONNX Runtime's operators that run a whole generation loop in one node."""

LAST_REAL_TOKEN = "nbtools.last_real_token"
"""Metadata key of the node that takes each row's hidden state at its last unmasked position."""


def find_last_token_gather(graph: ir.Graph) -> ir.Node | None:
    """Find the node marked with `LAST_REAL_TOKEN`.

    There is none if the graph returns logits for every position, or for the last one even when that is padding.
    """
    return next((node for node in graph if LAST_REAL_TOKEN in node.metadata_props), None)
