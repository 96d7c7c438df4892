"""Switch Transformers, whose experts are modules of their own."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.patching import Patch


def run_every_expert(experts: Any, hidden_states: Any, selected: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Run each expert on its own tokens, which may be none. `selected` is one-hot, (tokens, 1, experts)."""
    mixed: torch.Tensor = torch.zeros_like(hidden_states)
    for number, expert in enumerate(experts.values()):
        tokens = selected[:, 0, number].nonzero()[:, 0]
        mixed = mixed.index_put((tokens,), expert(hidden_states[tokens]))
    return mixed * weights


def list_patches(source: str) -> list[Patch]:
    return [
        Patch(
            f"{source}.SwitchTransformersExperts.forward",
            run_every_expert,
            "The layer loops over whichever experts were chosen, and a trace cannot follow that. The patch runs all.",
            name="every_expert",
        ),
        Patch(
            (torch.nn.Linear, "to"),
            lambda linear, *_: linear,
            "The router casts its weights in every pass, which a trace cannot do. They have that type already.",
            name="uncast_router",
        ),
    ]
