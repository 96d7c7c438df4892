"""Any causal language model that traces. One graph serves the prompt and every later token."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import transformers

from nbtools.base.errors import Error
from nbtools.bundle.bundle import DECODER, MODEL, TextFacts
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.thresholds import with_thresholds
from nbtools.conversion import caches
from nbtools.conversion.blocks import find_stack
from nbtools.conversion.family import Family, has_head
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, PAST, TOTAL, Plan, PortPlan
from nbtools.families.parts import cache_ports, declared_positions, sized_part
from nbtools.families.small import small_decoder
from nbtools.patching import Patch

_NO_CACHE = "This model keeps no plain key-value cache, so its graph has none and each token costs a whole pass."


def matches(config: Any, classes: Sequence[str]) -> bool:
    if not classes and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return True
    is_causal = has_head(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, config, classes, "ForCausalLM")
    return is_causal and bool(classes or not config.is_encoder_decoder)


def plan(model: Any, options: Options) -> Plan:
    layout = options.layout
    if layout == "merged":
        raise Error("layout='merged' is for encoder-decoders. A decoder's one graph serves every step; leave it out.")
    config = model.config.get_text_config(decoder=True)
    with torch.no_grad():
        probe = model(input_ids=torch.full((1, 1), 3), use_cache=True, return_dict=True)
    cache = probe.get(caches.ARGUMENT)
    entries = caches.unpack(cache) if layout is None and caches.holds_keys_and_values(cache) else {}
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    facts = TextFacts(
        vocab_size=model.get_input_embeddings().weight.shape[0],
        declared_positions=declared_positions(config),
        default_positions=_default_positions(model) if takes_positions else "count",
    )
    facts = with_thresholds(facts, config.to_dict())
    if entries and facts.rope_changes_after:
        facts = with_thresholds(
            replace(facts, rebuilds_cache_after=_find_cache_rebuild(model, facts)), config.to_dict()
        )
    inputs = [
        PortPlan("input_ids", Port(Role.TOKENS), (BATCH, LENGTH), vocab_size=facts.vocab_size),
        PortPlan("attention_mask", Port(Role.MASK), (BATCH, TOTAL if entries else LENGTH)),
        *[PortPlan("position_ids", Port(Role.POSITIONS), (BATCH, LENGTH))] * takes_positions,
        *cache_ports(entries, "past_key_values.{}.{}", Role.PAST, PAST),
    ]
    outputs = [
        PortPlan("logits", Port(Role.LOGITS), (BATCH, LENGTH, probe.logits.shape[-1])),
        *cache_ports(entries, "present.{}.{}", Role.PRESENT, TOTAL),
    ]
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    part = sized_part(
        MODEL if layout else DECODER,
        inputs,
        outputs,
        longest={TOTAL: facts.declared_positions},
        reach=max((window for window in windows if isinstance(window, int)), default=0),
        overrides={"use_cache": bool(entries), "return_dict": True},
        stacks=find_stack(model, model),
    )
    return Plan((part,), facts, () if entries or layout else (_NO_CACHE,))


def _find_cache_rebuild(model: Any, facts: TextFacts) -> int | None:
    """Ask `prepare_inputs_for_generation` at each threshold whether it wants the whole sequence again."""
    for length in facts.thresholds:
        held = torch.zeros(1, 1, length, 1)
        cache = caches.pack({Port(Role.PAST, 0, "key"): held, Port(Role.PAST, 0, "value"): held}, with_cross=False)
        token_ids = torch.ones(1, length + 1, dtype=torch.long)
        inputs = model.prepare_inputs_for_generation(
            token_ids, next_sequence_length=1, attention_mask=token_ids, use_cache=True, **{caches.ARGUMENT: cache}
        )
        if inputs.get(caches.ARGUMENT) is None and inputs["input_ids"].shape[1] > 1:
            return length
    return None


def _default_positions(model: Any) -> Literal["count", "mask"] | None:
    """Found by trying, with a gap in the mask, since a mere shift would not show under rotary embeddings."""
    inputs = {"input_ids": torch.tensor([[2, 3, 4]]), "attention_mask": torch.tensor([[1, 0, 1]]), "use_cache": False}

    def last_logits(**positions: Any) -> Any:
        with torch.no_grad():
            return model(**inputs, **positions, return_dict=True).logits[:, -1]

    default = last_logits()
    if torch.equal(default, last_logits(position_ids=torch.tensor([[0, 1, 2]]))):
        return "count"
    return "mask" if torch.equal(default, last_logits(position_ids=torch.tensor([[0, 0, 1]]))) else None


def patches(model: Any) -> list[Patch]:
    found = [
        Patch(
            "transformers.integrations.sdpa_attention.use_gqa_in_sdpa",
            lambda *_, **__: True,
            "With a mask, transformers copies the keys and values once for each query head that shares them. "
            "ONNX attention shares them itself, so the graph does without those copies.",
            name="grouped_heads",
        )
    ]
    config = model.config.get_text_config(decoder=True)
    if any(path.endswith(".experts") for path, _ in model.named_modules()):
        reason = "The usual expert layers loop over whichever experts were chosen, and a trace cannot follow that."
        found.append(Patch((config, "_experts_implementation_internal"), "batched_mm", reason, name="batched_experts"))
    return found


def particular(model_type: str, **changes: Any) -> Family:
    """The family of one kind of decoder, which differs from the general one only in `changes`."""

    def is_this_kind(config: Any, classes: Sequence[str]) -> bool:
        return config.model_type == model_type and matches(config, classes)

    return replace(FAMILY, name=model_type, matches=is_this_kind, **changes)


FAMILY = Family(
    name="decoder",
    tasks=("text-generation", "text-generation-with-past"),
    auto_class=transformers.AutoModelForCausalLM,
    matches=matches,
    plan=plan,
    patches=patches,
    tiny={
        "gpt2": partial(small_decoder, "gpt2"),
        "llama": partial(small_decoder, "llama", num_key_value_heads=2, tie_word_embeddings=True),
    },
)
