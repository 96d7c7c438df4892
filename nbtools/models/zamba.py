"""The first Zamba, whose Mamba layers run a selective scan for each of their heads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import transformers
from torch.nn import functional

from nbtools.conversion.options import Options
from nbtools.conversion.plan import Plan
from nbtools.graph.analysis.recurrence import Rule
from nbtools.models import decoder
from nbtools.models.common.recurrence import LOOP_REASON, recur
from nbtools.patching import Patch, apply_patches


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    planned = decoder.plan(model, options)
    return replace(planned, parts=tuple(replace(part, prefill_ignores_state=True) for part in planned.parts))


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    # Only now, since every export imports this file.
    from transformers.models.zamba import modeling_zamba

    mix = modeling_zamba.ZambaMambaMixer.forward

    def forward(self: Any, hidden_states: Any, cache: Any = None, **more: Any) -> Any:
        """The scan takes no state, so each call of it is handed the next head's."""
        past = None if cache is None else cache.get_recurrent_state(self.layer_idx)
        states = iter(() if past is None else past.unbind(1))

        def scan(*arguments: Any, **keywords: Any) -> Any:
            return _scan_head(next(states, None), *arguments, **keywords)

        with apply_patches([Patch((modeling_zamba, "mamba_selective_scan"), scan, LOOP_REASON)]):
            return mix(self, hidden_states, cache=cache, **more)

    own = Patch((modeling_zamba.ZambaMambaMixer, "forward"), forward, LOOP_REASON, name="mamba_scan")
    return [*decoder.patches(model), own]


def _scan_head(past: Any, x: Any, time_step: Any, a: Any, b: Any, c: Any, **given: Any) -> Any:
    """Scan one head. Its tokens lie along the last axis."""
    x, time_step, b, c = (each.transpose(1, 2) for each in (x, time_step, b, c))
    time_step = functional.softplus(time_step + given["delta_bias"])
    state = x.new_zeros(x.shape[0], *a.shape) if past is None else past
    state, outputs = recur(Rule.SELECTIVE, state, c, b, x, time_step, a)
    outputs = (outputs + x * given["D"]).transpose(1, 2) * functional.silu(given["z"])
    return (outputs, state) if given["return_last_state"] else outputs


FAMILY = decoder.derive_family("zamba", plan=plan, patches=patches, tiny={})
