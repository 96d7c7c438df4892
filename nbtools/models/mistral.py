"""Mistral, which attends only to a window of recent tokens.

The window is applied by the mask, as arithmetic on positions, so the graph is right at any length. Its cache keeps
every token all the same: trimming it would branch on the length, and a trace can keep only one branch.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from nbtools.conversion.options import Options
from nbtools.conversion.plan import Plan
from nbtools.models import decoder
from nbtools.models.common.tiny import build_tiny_decoder


def plan(model: Any, options: Options) -> Plan:
    """Plan as for any decoder, with a note on the sliding window."""
    general, window = decoder.plan(model, options), model.config.sliding_window
    if window is None or options.layout:
        return general
    note = f"Each token attends to the last {window}. The mask sees to that, and the cache keeps growing beyond it."
    return replace(general, notes=(*general.notes, note))


FAMILY = decoder.derive_family(
    "mistral",
    plan=plan,
    tiny={"mistral": partial(build_tiny_decoder, "mistral", num_key_value_heads=2, head_dim=8, sliding_window=8)},
)
