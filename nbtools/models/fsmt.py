"""FSMT, the translation models from fairseq. With a cache, their decoder gets no causal mask, as if for one token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nbtools.bundle.roles import Role
from nbtools.compat import transformers_caches
from nbtools.conversion.options import Options
from nbtools.conversion.plan import PartPlan, Plan
from nbtools.models import seq2seq


def matches(config: Any, classes: Sequence[str]) -> bool:
    return config.model_type == "fsmt" and seq2seq.matches(config, classes)


def plan(model: Any, options: Options) -> Plan:
    """Plan as for any encoder-decoder, but give the decoder its causal mask, so that it takes several tokens too."""

    def add_mask(part: PartPlan) -> PartPlan:
        has_cache = any(each.role == Role.PAST for each in part.inputs)
        return replace(part, call=partial(_call_with_causal_mask, part.call)) if has_cache else part

    planned = seq2seq.plan(model, options)
    return replace(planned, parts=tuple(map(add_mask, planned.parts)))


def _call_with_causal_mask(call: Callable[..., Any], model: Any, **inputs: Any) -> Any:
    past, new = inputs[transformers_caches.ARGUMENT].get_seq_length(), inputs["decoder_input_ids"].shape[1]
    mask = torch.where(torch.arange(past + new) > past + torch.arange(new)[:, None], -torch.inf, 0.0)

    def pass_mask(_decoder: Any, args: Any, keywords: dict[str, Any]) -> Any:
        return args, {**keywords, "decoder_causal_mask": mask}

    with model.get_decoder().register_forward_pre_hook(pass_mask, with_kwargs=True):
        return call(model, **inputs)


FAMILY = replace(seq2seq.FAMILY, name="fsmt", matches=matches, plan=plan, tiny={})
