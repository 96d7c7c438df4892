"""Adapts a parity check to a single file, which holds the whole search. Any other bundle passes through unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.parity.result import Parity
from nbtools.surgery.in_graph.assembly import read_generation_config
from nbtools.surgery.in_graph.search_op import generation_op
from nbtools.surgery.in_graph.search_op.notes import describe_search_differences
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.search_op.running import is_mask_derivable


def disable_sampling(bundle: Bundle, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Switch sampling off in the keywords of `generate`, since no graph draws the same random numbers as PyTorch."""
    if bundle.search is None:
        return dict(keywords)
    dropped = ["temperature", "top_k", "top_p", "seed"]
    settings = _resolve_settings(bundle, keywords)
    if settings.get("do_sample") and (settings.get("num_beams") or 1) == 1:
        dropped.append("num_return_sequences")
    return {**{name: value for name, value in keywords.items() if name not in dropped}, "do_sample": False}


def attribute_difference(parity: Parity, bundle: Bundle, keywords: Mapping[str, Any]) -> Parity:
    """Add to the verdict how a single file was compared, and the known differences of its search operator."""
    if bundle.search is None:
        return parity
    remarks = ["The tokens came from the single file, and the logits from the decoder inside it."]
    settings = _resolve_settings(bundle, keywords)
    if settings.get("do_sample"):
        remarks.append("Sampling was off on both sides, since no graph draws PyTorch's random numbers.")
    plan = _find_operator_plan(bundle)
    if plan and parity.finding == "different search" and (known := list(describe_search_differences(plan, settings))):
        remarks += ["The cause may also be a known difference of the operator.", *known]
    return replace(parity, verdict=" ".join([parity.verdict, *remarks]))


def get_max_new_tokens(bundle: Bundle, prompt_length: int) -> int | None:
    """Find how many tokens a search operator can add to a prompt. Return `None` for a bundle without one."""
    plan = _find_operator_plan(bundle)
    return None if plan is None else plan.find_max_length(prompt_length) - prompt_length


def can_generate(bundle: Bundle, input_ids: np.ndarray, mask: np.ndarray, new_tokens: int) -> bool:
    """Tell whether the bundle's search operator, if it has one, accepts this test case.

    `input_ids` are the prompts of a decoder-only model, or the input of an encoder.
    """
    if (plan := _find_operator_plan(bundle)) is None:
        return True
    prompt_length = len(plan.decoder_prompt) if plan.model_type.has_encoder else input_ids.shape[1]
    fewest = 2 if plan.encoder_runs_prefill else 1
    if not fewest <= new_tokens <= plan.find_max_length(prompt_length) - prompt_length:
        return False
    return plan.variant.custom_attention_mask is not False or is_mask_derivable(plan, input_ids, mask)


def _find_operator_plan(bundle: Bundle) -> OperatorPlan | None:
    has_operator = bundle.search and bundle.search.step.surgery == generation_op.name
    return OperatorPlan.from_single_file(bundle) if has_operator else None


def _resolve_settings(bundle: Bundle, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the settings of the model, the surgery, a passed `generation_config` and the call. The later ones win."""
    assert bundle.search is not None
    passed_config = getattr(keywords.get("generation_config"), "__dict__", {})
    passed = {name: value for name, value in passed_config.items() if value is not None}
    return {**read_generation_config(bundle), **bundle.search.settings, **passed, **keywords}
