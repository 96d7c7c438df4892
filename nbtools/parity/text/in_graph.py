"""What parity does differently for a graph that holds the whole search. Any other bundle passes unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.parity.result import Parity
from nbtools.surgery.in_graph import saved_settings
from nbtools.surgery.in_graph.search_op import generation_op
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.search_op.running import is_mask_derivable, plan_of
from nbtools.surgery.in_graph.search_op.statement import search_differences


def without_chance(bundle: Bundle, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """No graph draws the numbers that PyTorch does, so both sides take the most likely tokens."""
    if bundle.search is None:
        return dict(keywords)
    aside = ["temperature", "top_k", "top_p", "seed"]
    in_force = _settings_in_force(bundle, keywords)
    if in_force.get("do_sample") and (in_force.get("num_beams") or 1) == 1:
        aside.append("num_return_sequences")
    return {**{name: value for name, value in keywords.items() if name not in aside}, "do_sample": False}


def attributed(parity: Parity, bundle: Bundle, keywords: Mapping[str, Any]) -> Parity:
    """The verdict, with what it rests on."""
    if bundle.search is None:
        return parity
    remarks = ["The tokens came from the single file, and the logits from the decoder inside it."]
    in_force = _settings_in_force(bundle, keywords)
    if in_force.get("do_sample"):
        remarks.append("Sampling was off on both sides, since no graph draws PyTorch's random numbers.")
    plan = _operator_plan(bundle)
    if plan and parity.finding == "different search":
        known = list(search_differences(plan, in_force))
        remarks += ["The cause may also be a known difference of the operator.", *known] if known else []
    return replace(parity, verdict=" ".join([parity.verdict, *remarks]))


def most_new_tokens(bundle: Bundle, width: int) -> int | None:
    """How many tokens a search operator can add to a prompt of `width`. `None` for any other bundle."""
    plan = _operator_plan(bundle)
    return None if plan is None else min(plan.longest, plan.longest_with_cache(width) or plan.longest) - width


def can_generate(bundle: Bundle, input_ids: np.ndarray, mask: np.ndarray, new_tokens: int) -> bool:
    """False for a test case that a search operator refuses. `input_ids` are a decoder's prompts, or T5's sources."""
    if (plan := _operator_plan(bundle)) is None:
        return True
    width = {"gpt": input_ids.shape[1], "t5": 1, "whisper": len(plan.prompt)}[plan.contracts.form]
    if not 1 + plan.encoder_takes_a_step <= new_tokens <= (most_new_tokens(bundle, width) or 0):
        return False
    return plan.variant.custom_attention_mask is not False or is_mask_derivable(plan, input_ids, mask)


def _operator_plan(bundle: Bundle) -> Plan | None:
    return plan_of(bundle) if bundle.search and bundle.search.step.surgery == generation_op.name else None


def _settings_in_force(bundle: Bundle, keywords: Mapping[str, Any]) -> dict[str, Any]:
    assert bundle.search is not None
    passed = getattr(keywords.get("generation_config"), "__dict__", {})
    chosen = {name: value for name, value in passed.items() if value is not None}
    return {**saved_settings(bundle), **bundle.search.settings, **chosen, **keywords}
