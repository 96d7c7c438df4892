"""The patch for transformers' mixture-of-experts layers, which loop over whichever experts were chosen."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.compat import transformers_models
from nbtools.conversion.tracing.experts import GROUPED_PRODUCT
from nbtools.conversion.tracing.placeholders import trace_placeholder
from nbtools.patching import Patch

_REASON = (
    "The usual expert layers loop over whichever experts were chosen, and a trace cannot follow that. The patch sorts "
    "the tokens by expert, and gives each expert one matrix product with its own tokens."
)


def run_experts(experts: Any, hidden_states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Mix the experts' results. `chosen` and `weights` are (tokens, experts per token)."""
    per_token = chosen.shape[1]
    expert_ids, order = chosen.flatten().sort()
    counts = (expert_ids[:, None] == torch.arange(experts.down_proj.shape[0])).sum(0)

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        product = _multiply_groups(rows, counts, getattr(experts, name), experts.is_transposed)
        return product + getattr(experts, f"{name}_bias")[expert_ids] if experts.has_bias else product

    token_ids = torch.arange(chosen.shape[0])[:, None].expand(-1, per_token).flatten()
    inner = project(hidden_states[token_ids[order]], "gate_up_proj" if experts.has_gate else "up_proj")
    results = project(transformers_models.activate_experts(experts, inner), "down_proj")
    results = transformers_models.normalize_experts(experts, results, expert_ids)
    return (results[order.argsort()].unflatten(0, (-1, per_token)) * weights[..., None]).sum(1)


def _multiply_groups(rows: Any, counts: torch.Tensor, stacked: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """Multiply each run of rows by its expert's matrix, which is (outputs, inputs) unless `is_transposed`."""
    if torch.compiler.is_exporting():
        shape = rows.shape[0], stacked.shape[2 if is_transposed else 1]
        return trace_placeholder(GROUPED_PRODUCT, [rows, counts, stacked], [shape], transB=int(not is_transposed))[0]
    groups = zip(rows.split(counts.tolist()), stacked, strict=True)
    return torch.cat([group @ (matrix if is_transposed else matrix.T) for group, matrix in groups])


def list_expert_patches(model: torch.nn.Module) -> list[Patch]:
    """List the patch, if the model has experts whose implementation transformers lets one choose."""
    if not any(map(transformers_models.is_experts, model.modules())):
        return []
    return [Patch(transformers_models.CHOOSE_EXPERTS, lambda *_: run_experts, _REASON, name="batched_experts")]
