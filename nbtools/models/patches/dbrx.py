"""DBRX, whose experts' matrices lie one below the other in three weights."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.models.common.experts import SORTING_REASON, mix_experts, multiply_groups
from nbtools.patching import Patch


def run_experts(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> torch.Tensor:
    mlp = experts.mlp

    def compute(rows: torch.Tensor, _expert_ids: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        gate, up = (multiply_groups(rows, counts, weight, is_transposed=False) for weight in (mlp.w1, mlp.v1))
        return multiply_groups(mlp.activation_fn(gate) * up, counts, mlp.w2, is_transposed=True)

    mixed = mix_experts(compute, experts.num_experts, hidden_states.flatten(0, 1), top_k_index, top_k_weights)
    return mixed.view_as(hidden_states)


def list_patches(source: str) -> list[Patch]:
    return [Patch(f"{source}.DbrxExperts.forward", run_experts, SORTING_REASON, name="batched_experts")]
