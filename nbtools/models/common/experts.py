"""The patch for transformers' mixture-of-experts layers, which loop over whichever experts were chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbtools.compat import transformers_models
from nbtools.conversion.tracing.experts import GROUPED_PRODUCT
from nbtools.conversion.tracing.placeholders import trace_placeholder
from nbtools.patching import Patch

SORTING_REASON = (
    "The usual expert layers loop over whichever experts were chosen, and a trace cannot follow that. The patch sorts "
    "the tokens by expert, and gives each expert one matrix product with its own tokens."
)


def run_experts(experts: Any, hidden_states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Mix the results of transformers' usual experts."""

    def compute(rows: torch.Tensor, expert_ids: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            product = multiply_groups(rows, counts, getattr(experts, name), experts.is_transposed)
            return product + getattr(experts, f"{name}_bias")[expert_ids] if experts.has_bias else product

        inner = project(rows, "gate_up_proj" if experts.has_gate else "up_proj")
        results = project(transformers_models.activate_experts(experts, inner), "down_proj")
        return transformers_models.normalize_experts(experts, results, expert_ids)

    return mix_experts(compute, experts.down_proj.shape[0], hidden_states, chosen, weights)


def mix_experts(
    compute: Callable[..., Any], count: int, hidden_states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Mix the results of `count` experts. `chosen` and `weights` are (tokens, experts per token).

    `compute` takes the tokens' rows sorted by expert, each row's expert, and each expert's number of rows.
    """
    per_token = chosen.shape[1]
    expert_ids, order = chosen.flatten().sort()
    counts = (expert_ids[:, None] == torch.arange(count)).sum(0)
    token_ids = torch.arange(chosen.shape[0])[:, None].expand(-1, per_token).flatten()
    results = compute(hidden_states[token_ids[order]], expert_ids, counts)
    return (results[order.argsort()].unflatten(0, (-1, per_token)) * weights[..., None]).sum(1)


def multiply_groups(rows: Any, counts: torch.Tensor, stacked: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """Multiply each run of rows by its expert's matrix, which is (outputs, inputs) unless `is_transposed`.

    The matrices lie along a first axis of `stacked`, or one below the other.
    """
    count = counts.shape[0]
    matrices = stacked.reshape(count, -1, stacked.shape[-1])
    if torch.compiler.is_exporting():
        shape = rows.shape[0], matrices.shape[2 if is_transposed else 1]
        attributes = {"transB": int(not is_transposed), "experts": count}
        return trace_placeholder(GROUPED_PRODUCT, [rows, counts, stacked], [shape], **attributes)[0]
    groups = zip(rows.split(counts.tolist()), matrices, strict=True)
    return torch.cat([group @ (matrix if is_transposed else matrix.T) for group, matrix in groups])


def list_expert_patches(model: torch.nn.Module) -> list[Patch]:
    """List the patch, if the model has experts whose implementation transformers lets one choose."""
    if not any(map(transformers_models.is_experts, model.modules())):
        return []
    return [Patch(transformers_models.CHOOSE_EXPERTS, lambda *_: run_experts, SORTING_REASON, name="batched_experts")]
