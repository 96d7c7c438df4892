"""Any causal language model that traces. One graph serves the prompt and every later token."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
import transformers

from nbtools.bundle.bundle import DECODER, TextFacts
from nbtools.bundle.roles import Port, Role
from nbtools.conversion import caches
from nbtools.conversion.blocks import find_stack
from nbtools.conversion.family import Family
from nbtools.conversion.plan import BATCH, LENGTH, PAST, TOTAL, Case, PartPlan, Plan, PortPlan
from nbtools.families.small import small_decoder
from nbtools.patching import Patch
from nbtools.surgery import fuse_activations, fuse_norms

# (batch, length, past, padded): single and many, empty and filled, odd and even.
_CHECKS = ((1, 1, 0, False), (3, 17, 0, True), (3, 1, 9, True), (5, 2, 1, False), (1, 66, 0, False), (1, 6, 9, False))
_NO_CACHE = "This model keeps no plain key-value cache, so its graph has none and each token costs a whole pass."


def matches(config: Any, classes: Sequence[str]) -> bool:
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    remote = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if not classes:
        return bool(known or remote) and not config.is_encoder_decoder
    return any(name == getattr(known, "__name__", None) or name.endswith("ForCausalLM") for name in classes)


def plan(model: Any) -> Plan:
    config = model.config.get_text_config(decoder=True)
    with torch.no_grad():
        probe = model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=True, return_dict=True)
    cache = probe.get(caches.ARGUMENT)
    entries = caches.unpack(cache) if caches.holds_keys_and_values(cache) else {}
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    facts = TextFacts(
        vocab_size=model.get_input_embeddings().weight.shape[0],
        declared_positions=declared_positions(config),
        default_positions=_default_positions(model) if takes_positions else "count",
    )
    inputs = [
        PortPlan("input_ids", Port(Role.TOKENS), (BATCH, LENGTH)),
        PortPlan("attention_mask", Port(Role.MASK), (BATCH, TOTAL if entries else LENGTH)),
        *[PortPlan("position_ids", Port(Role.POSITIONS), (BATCH, LENGTH))] * takes_positions,
    ]
    part = PartPlan(
        DECODER,
        inputs=(*inputs, *cache_ports(entries, "past_key_values", Role.PAST, PAST)),
        outputs=(
            PortPlan("logits", Port(Role.LOGITS), (BATCH, LENGTH, probe.logits.shape[-1])),
            *cache_ports(entries, "present", Role.PRESENT, TOTAL),
        ),
        traced=_case(bool(entries), 2, 3, 4, True),
        checks=_checks(config, facts.declared_positions, bool(entries)),
        overrides={"use_cache": bool(entries), "return_dict": True},
        stack=find_stack(model),
        longest=facts.declared_positions,
    )
    return Plan((part,), facts, () if entries else (_NO_CACHE,))


def declared_positions(config: Any) -> int | None:
    sizes = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def cache_ports(entries: dict[Port, Any], prefix: str, role: Role, length: str) -> list[PortPlan]:
    return [
        PortPlan(
            f"{prefix}.{port.layer}.{port.entry}",
            Port(role, port.layer, port.entry),
            (BATCH, tensor.shape[1], length, tensor.shape[3]),
        )
        for port, tensor in entries.items()
    ]


def _case(is_cached: bool, batch: int, length: int, past: int, padded: bool) -> Case:
    return Case({BATCH: batch, LENGTH: length, **({PAST: past} if is_cached else {})}, padded)


def _checks(config: Any, longest: int | None, is_cached: bool) -> tuple[Case, ...]:
    """The usual sizes, and a cache beyond the attention window, as far as the model's positions reach."""
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    beyond = [(1, 2, window + 1, False) for window in windows if isinstance(window, int) and window > 0]
    cases = []
    for batch, length, past, padded in (*_CHECKS, *beyond):
        length = min(length, longest or length)
        past = min(past, longest - length) if longest else past
        cases.append(_case(is_cached, batch, length, past, padded))
    return tuple(case for case in cases if case.is_affordable)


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


FAMILY = Family(
    name="decoder",
    tasks=("text-generation", "text-generation-with-past"),
    auto_class=transformers.AutoModelForCausalLM,
    matches=matches,
    plan=plan,
    patches=patches,
    recipe=(fuse_activations(), fuse_norms()),
    tiny={
        "gpt2": partial(small_decoder, "gpt2"),
        "llama": partial(small_decoder, "llama", num_key_value_heads=2, tie_word_embeddings=True),
    },
)
