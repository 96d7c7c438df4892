"""Decoder-only language models. One graph with a KV cache serves the prefill and every decoding step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from nbtools.base.errors import Error
from nbtools.bundle.bundle import DECODER, MODEL
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import TextSpec
from nbtools.bundle.thresholds import add_thresholds
from nbtools.compat import transformers_caches
from nbtools.conversion.family import Family, has_head, is_masked_lm
from nbtools.conversion.kv_cache import unpack_cache
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, PAST, TOTAL, Plan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.conversion.verification.cost import count_affordable_tokens
from nbtools.models.common.experts import list_expert_patches
from nbtools.models.common.latent_attention import list_latent_attention_patches
from nbtools.models.common.plans import get_declared_positions, plan_cache_ports, plan_text_graph
from nbtools.models.common.probing import InputProbe, find_cache_rebuild, probe_positions
from nbtools.models.common.recurrence import list_recurrence_patches, prefill_ignores_state
from nbtools.models.common.rope import list_rope_patches
from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.models.patches import list_architecture_patches
from nbtools.patching import Patch

_NO_CACHE = "This model keeps no cache that the export knows, so its graph has none and each token costs a whole pass."


def matches(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
    """Tell whether a checkpoint with this config and these class names is a causal language model."""
    # Custom code may call its class anything, such as QWenLMHeadModel.
    custom = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if custom and (not classes or str(custom).rpartition(".")[2] in classes):
        return True
    is_causal = has_head(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, config, classes, "ForCausalLM")
    return is_causal and bool(classes or not config.is_encoder_decoder) and not is_masked_lm(config, classes)


def plan(model: transformers.PreTrainedModel, options: Options, call: Callable[..., Any] | None = None) -> Plan:
    """Plan the decoder graph. One forward pass shows the shapes of its KV cache, and probes show its inputs.

    `call` runs a model that keeps its state in its own way, as one that takes and returns a usual cache.
    """
    layout = options.layout
    if layout == "merged":
        raise Error("layout='merged' is for encoder-decoders. A decoder's one graph serves every step; leave it out.")
    config = model.config.get_text_config(decoder=True)
    with torch.no_grad():
        probe = (partial(call, model) if call else model)(
            input_ids=torch.full((1, 1), 3), use_cache=True, return_dict=True
        )
    cache = probe.get(transformers_caches.ARGUMENT)
    entries = unpack_cache(cache) if layout is None and transformers_caches.holds_known_state(cache) else {}
    spec = TextSpec(model.get_input_embeddings().weight.shape[0], get_declared_positions(config))
    input_probe = InputProbe.for_decoder(model)
    spec, takes_positions = probe_positions(model, input_probe, spec)
    spec = add_thresholds(input_probe.add_unused_inputs(spec), config.to_dict())
    if spec.rope_changes_after:
        spec = replace(spec, rebuilds_cache_after=find_cache_rebuild(model, spec.thresholds))
    inputs = [
        PortPlan("input_ids", Port(Role.TOKENS), (BATCH, LENGTH), vocab_size=spec.vocab_size),
        PortPlan("attention_mask", Port(Role.MASK), (BATCH, TOTAL if entries else LENGTH)),
        *[PortPlan("position_ids", Port(Role.POSITIONS), (BATCH, LENGTH))] * takes_positions,
        *plan_cache_ports(entries, "past_key_values.{}.{}", Role.PAST, PAST),
    ]
    outputs = [
        PortPlan("logits", Port(Role.LOGITS), (BATCH, LENGTH, probe["logits"].shape[-1])),
        *plan_cache_ports(entries, "present.{}.{}", Role.PRESENT, TOTAL),
    ]
    part = plan_text_graph(
        MODEL if layout else DECODER,
        inputs,
        outputs,
        # Dynamic RoPE only starts to act beyond the declared positions.
        longest={TOTAL: None if spec.has_dynamic_rope else spec.declared_positions},
        affordable_tokens=count_affordable_tokens(model, spec.vocab_size),
        thresholds=spec.thresholds,
        prefill_ignores_state=prefill_ignores_state(model),
        overrides={"use_cache": bool(entries), "return_dict": True},
        # The blocks of a vision tower may be the larger, and do not run.
        stacks=find_stack(model, model.get_decoder() if hasattr(model.config, "vision_config") else model),
    )
    if call:
        part = replace(part, call=call)
    elif entries and not any(port.entry == "key" for port in entries):
        part = replace(part, call=_call_with_new_mask)
    return Plan((part,), spec, () if entries or layout else (_NO_CACHE,))


def _call_with_new_mask(model: torch.nn.Module, attention_mask: torch.Tensor, **arguments: Any) -> Any:
    """A model with no attention takes a mask of the new tokens alone. The graph's covers the past, as in any other."""
    return model(**arguments, attention_mask=attention_mask[:, -arguments["input_ids"].shape[1] :])


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    """List the patches for grouped-query and latent attention, experts, recurrences and length-dependent RoPE."""
    found = [
        Patch(
            "transformers.integrations.sdpa_attention.use_gqa_in_sdpa",
            lambda *_, **__: True,
            "With a mask, transformers copies the keys and values once for each query head that shares them. "
            "ONNX attention shares them itself, so the graph does without those copies.",
            name="grouped_heads",
        )
    ]
    found += [*list_latent_attention_patches(model), *list_architecture_patches(model)]
    return [*found, *list_expert_patches(model), *list_recurrence_patches(model), *list_rope_patches(model)]


def load_processor(name: str, **options: Any) -> Any:
    """Load the processor. The export takes only text, so the tokenizer will do if the rest cannot be loaded."""
    try:
        return transformers.AutoProcessor.from_pretrained(name, **options)
    except (OSError, ImportError):
        return transformers.AutoTokenizer.from_pretrained(name, **options)


def derive_family(model_type: str, **changes: Any) -> Family:
    """Derive the family of one `model_type` from the general decoder family, replacing the fields in `changes`."""

    def is_this_kind(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
        return config.model_type == model_type and matches(config, classes)

    return replace(FAMILY, name=model_type, matches=is_this_kind, **changes)


FAMILY = Family(
    name="decoder",
    tasks=("text-generation", "text-generation-with-past"),
    auto_class=transformers.AutoModelForCausalLM,
    matches=matches,
    plan=plan,
    patches=patches,
    load_processor=load_processor,
    tiny={
        "gpt2": partial(build_tiny_decoder, "gpt2"),
        "llama": partial(build_tiny_decoder, "llama", num_key_value_heads=2, tie_word_embeddings=True),
    },
)
