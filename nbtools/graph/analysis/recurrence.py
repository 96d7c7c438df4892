"""The recurrences of state-space and linear-attention layers, which an export writes as a `Scan` over the tokens.

Each takes a state and inputs of (batch, tokens, ...), and returns the state after the last token, and the outputs.
"""

from __future__ import annotations

from enum import StrEnum

import onnx_ir as ir

from nbtools.graph.provenance import RECURRENCE
from nbtools.graph.values import dims_of


class Rule(StrEnum):
    """How a token updates the state S. The inputs come in this order, after the state."""

    GATED = "gated"
    """Mamba-2: S of (batch, heads, key size, value size); query, key, value, log decay. S = decay * S + k v^T."""
    GATED_DELTA = "gated_delta"
    """Gated DeltaNet: the same, and beta. The value that is written is beta * (v - S^T k), after the decay."""
    SELECTIVE = "selective"
    """Mamba: S of (batch, channels, state size); C, B, x, time step, and A, which is the same for all tokens."""
    RUNNING_MAXIMUM = "running_maximum"
    """What keeps xLSTM's exponentials in range: S of (batch, heads); log decay, x. S = max(S + log decay, x)."""


def decays_by_channel(log_decay: ir.Value) -> bool:
    """Tell whether a gated rule has a decay for each channel of the key, and not only one for each head."""
    return len(dims_of(log_decay) or ()) == 4


def get_rule(node: ir.Node) -> Rule | None:
    """Return the rule of a `Scan` that an export wrote."""
    rule = node.metadata_props.get(RECURRENCE)
    return Rule(rule) if node.op_type == "Scan" and rule is not None and rule in list(Rule) else None
