"""Patches for transformers' recurrence functions, which loop over tokens or chunks in Python.

Every model of a kind has its own copy of the same function, so they are found by name in the model's modules.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from nbtools.conversion.tracing.placeholders import trace_placeholder
from nbtools.graph.analysis.recurrence import Rule
from nbtools.patching import Patch

LOOP_REASON = (
    "It loops over tokens or chunks in Python, and a trace would fix their number. The patch leaves one node, which "
    "becomes a Scan over any number of tokens."
)
_L2_EPSILON = 1e-6


def recur(rule: Rule, state: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Run a recurrence over the tokens, and return the last state and the outputs. A trace gets a placeholder."""
    if torch.compiler.is_exporting():
        shape = inputs[1 if rule == Rule.RUNNING_MAXIMUM else 2].shape
        last, outputs = trace_placeholder(rule, [state, *inputs], [state.shape, shape])
        return last, outputs
    own_steps: dict[Rule, Any] = {Rule.SELECTIVE: _step_selective, Rule.RUNNING_MAXIMUM: _step_maximum}
    step, constants = own_steps.get(rule, _step_gated), inputs[-1:] if rule == Rule.SELECTIVE else ()
    steps = []
    for token in zip(*(each.unbind(1) for each in inputs[: len(inputs) - len(constants)]), strict=True):
        state, output = step(state, *token, *constants)
        steps.append(output)
    return state, torch.stack(steps, dim=1)


def _step_gated(state: Any, query: Any, key: Any, value: Any, log_decay: Any, beta: Any = None) -> tuple[Any, Any]:
    decay = log_decay.exp()[..., None]
    state = state * (decay if decay.ndim == state.ndim else decay[..., None])
    if beta is not None:
        value = beta[..., None] * (value - torch.einsum("bhk,bhkv->bhv", key, state))
    state = state + key[..., None] * value[..., None, :]
    return state, torch.einsum("bhk,bhkv->bhv", query, state)


def _step_maximum(state: Any, log_decay: Any, x: Any) -> tuple[Any, Any]:
    state = torch.maximum(state + log_decay, x)
    return state, state


def _step_selective(state: Any, c: Any, b: Any, x: Any, time_step: Any, a: Any) -> tuple[Any, Any]:
    state = state * (time_step[..., None] * a).exp() + (time_step * x)[..., None] * b[:, None]
    return state, torch.einsum("bdn,bn->bd", state, c)


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Gated DeltaNet, as in Qwen3-Next and Qwen3.5. In Kimi Linear, `g` has a decay for each channel of the key."""
    if use_qk_l2norm_in_kernel:
        query, key = (each * torch.rsqrt((each * each).sum(-1, keepdim=True) + _L2_EPSILON) for each in (query, key))
    rows, _length, heads, value_size = value.shape
    query, key = (_repeat_groups(each, heads) for each in (query * query.shape[-1] ** -0.5, key))
    state = value.new_zeros(rows, heads, key.shape[-1], value_size) if initial_state is None else initial_state
    state, outputs = recur(Rule.GATED_DELTA, state, query, key, value, g, beta)
    return outputs, state if output_final_state else None


def mamba2_scan(module: Any, hidden_states: Any, b: Any, c: Any, time_step: Any, cache: Any, **_: Any) -> torch.Tensor:
    """Mamba-2's state-space layer, as in Bamba, Falcon-H1, Granite and Nemotron-H."""
    rows, length, _width = hidden_states.shape
    heads, past = module.num_heads, None if cache is None else cache.get_recurrent_state(module.layer_idx)
    time_step = functional.softplus(time_step + module.dt_bias)
    if tuple(module.time_step_limit) != (0.0, float("inf")):
        # transformers applies the limit to a prompt, and not in a decode step.
        is_step = torch.full((), length) == (-1 if past is None else 1)
        time_step = torch.where(is_step, time_step, time_step.clamp(*module.time_step_limit))
    x = hidden_states.unflatten(-1, (heads, module.head_dim))
    key, query = (_repeat_groups(each.unflatten(-1, (module.n_groups, -1)), heads) for each in (b, c))
    # The cache has the state's last two axes in the other order.
    state = x.new_zeros(rows, heads, module.ssm_state_size, module.head_dim) if past is None else past.transpose(2, 3)
    state, outputs = recur(Rule.GATED, state, query, key, x * time_step[..., None], -module.A_log.exp() * time_step)
    if cache is not None:
        cache.update_recurrent_state(state.transpose(2, 3), module.layer_idx)
    return (outputs + x * module.D[:, None]).flatten(2)


def mamba_scan(module: Any, hidden_states: Any, time_step: Any, b: Any, c: Any, gate: Any, cache: Any, **_: Any) -> Any:
    """Mamba's selective scan, as in Jamba and FalconMamba. Its tokens lie along the last axis."""
    x, time_step = hidden_states.transpose(1, 2), time_step.transpose(1, 2)
    time_step = functional.softplus(time_step if module.dt_proj.bias is None else time_step + module.dt_proj.bias)
    past = None if cache is None else cache.get_recurrent_state(module.layer_idx)
    state = x.new_zeros(x.shape[0], *module.A_log.shape) if past is None else past
    state, outputs = recur(Rule.SELECTIVE, state, c, b, x, time_step, -module.A_log.exp())
    if cache is not None:
        cache.update_recurrent_state(state, module.layer_idx)
    return (outputs + x * module.D).transpose(1, 2) * functional.silu(gate)


def _repeat_groups(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    """Give each head its group's entry, along the axis of the groups in (batch, tokens, groups, size)."""
    groups = grouped.shape[2]
    return grouped if groups == heads else grouped[:, :, :, None].expand(-1, -1, -1, heads // groups, -1).flatten(2, 3)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": gated_delta_rule,
    "chunk_kimi_delta_attention": gated_delta_rule,
    "mamba2_scan_forward": mamba2_scan,
    "mamba_scan_forward": mamba_scan,
}


def list_recurrence_patches(model: torch.nn.Module) -> list[Patch]:
    """List a patch for each recurrence function that the model's code has."""
    sources = dict.fromkeys(sys.modules.get(type(module).__module__) for module in model.modules())
    found = {name: source for source in sources for name in _REPLACEMENTS if hasattr(source, name)}
    return [
        Patch((source, name), _REPLACEMENTS[name], LOOP_REASON, name=_REPLACEMENTS[name].__name__)
        for name, source in found.items()
    ]


def prefill_ignores_state(model: torch.nn.Module) -> bool:
    """Whether PyTorch starts a pass of several tokens from an empty recurrent state, as its Mamba does."""
    return any(patch.replacement is mamba_scan for patch in list_recurrence_patches(model))
