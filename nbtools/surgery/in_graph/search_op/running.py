"""One call of `generate`, as a call of the file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.data.inputs import cast_safely
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import name_of, required_inputs
from nbtools.runtime.engine import Engine
from nbtools.runtime.in_graph_search import SearchCall, SearchOutput, run_file, runs
from nbtools.surgery.in_graph.search_op.inputs import SEEDS
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.search_op.settings import Settings, validate_settings
from nbtools.surgery.in_graph.search_op.statement import needs_gpu

MASKS = ("vocab_mask", "prefix_vocab_mask", "presence_mask")

_MOST_WORKING_BYTES = 4e9
_GREEDY_INPUTS = 7
_GREEDY_ATTRIBUTES = ("decoder", "init_decoder", "model_type", "eos_token_id", "pad_token_id", "no_repeat_ngram_size")


@runs("generation_op", keywords=MASKS)
def run(engine: Engine, query: SearchCall) -> SearchOutput:
    plan = plan_of(engine.bundle)
    _check_device(plan, engine)
    feeds, asked = feeds_for(engine.bundle, query), validate_settings(query.settings, plan.saved)
    is_greedy_limit = plan.operator == "Sampling" and not asked.do_sample
    return _found(plan, asked, query, run_file(_without_sampling(engine) if is_greedy_limit else engine, feeds))


def detect_language(engine: Engine, features: np.ndarray, start: int) -> np.ndarray:
    """The token of the language that the file takes each recording for, when it is given no prompt."""
    plan, inputs = plan_of(engine.bundle), required_inputs(engine.bundle[MODEL].graph)
    if not plan.detects_language:
        raise Error("This file was made for one language, and detects none. Pass language=, or apply generation_op().")
    _check_device(plan, engine)
    offered = {"input_features": features, "max_length": [len(plan.prompt) + 2], "min_length": [0]}
    offered |= {"vocab_mask": np.ones(plan.vocab_size), "prefix_vocab_mask": np.ones((len(features), plan.vocab_size))}
    feeds = {
        name_of(each): np.asarray(offered.get(name_of(each), [1]), each.dtype.numpy()) for each in inputs if each.dtype
    }
    return run_file(engine, feeds)["sequences"][:, 0, 1].astype(np.int64)


def _check_device(plan: Plan, engine: Engine) -> None:
    if (reason := needs_gpu(plan)) and engine.runtime_options.device == "cpu":
        raise Error(f"This file cannot run on a CPU: {reason}. Use configure(device='cuda'), or undo generation_op.")


def plan_of(bundle: Bundle) -> Plan:
    assert bundle.search is not None
    return Plan.of(bundle.inside, bundle.search.step.parameters)


def feeds_for(bundle: Bundle, query: SearchCall) -> dict[str, np.ndarray]:
    """In the order of the file's inputs."""
    plan = plan_of(bundle)
    asked = validate_settings(query.settings, plan.saved)
    _check_fixed(plan, asked, query)
    _check_size(plan, asked, query)
    inputs = {name_of(value): value for value in bundle[MODEL].graph.inputs}
    offered = {**_prompts(plan, query, inputs), **_numbers(asked, query), **_masks(plan, asked, query, inputs)}
    return {
        name: cast_safely(name, offered[name], value.dtype.numpy()) for name, value in inputs.items() if value.dtype
    }


def _check_fixed(plan: Plan, asked: Settings, query: SearchCall) -> None:
    """What is an attribute of the operator, or chose it, cannot change with the call."""
    fixed = ["eos_token_id", "no_repeat_ngram_size"]
    fixed += ["do_sample", "temperature", "top_k", "top_p"] * asked.do_sample
    fixed += ["early_stopping" if plan.has_beams else "num_beams"] * (asked.num_beams > 1)
    for name in fixed:
        if (wanted := getattr(asked, name)) != (held := getattr(plan.settings, name)):
            raise Error(
                f"{name} is fixed in this file, at {held!r}. For another value, apply generation_op({name}={wanted!r})."
            )
    if query.settings.get("output_scores") and not plan.variant.output_token_scores:
        raise Error("output_scores needs BeamSearch's third output. Apply generation_op(output_token_scores=True).")


def _check_size(plan: Plan, asked: Settings, query: SearchCall) -> None:
    rows, width = query.prompt.shape
    length = width + query.max_new_tokens
    if length > plan.longest:
        raise Error(
            f"{plan.operator} stops at {plan.longest:,} tokens, and this call has {length:,}. Lower max_new_tokens."
        )
    if (longest := plan.longest_with_cache(width)) and length > longest:
        raise Error(
            f"This model rebuilds its KV cache once a text passes {longest - 1:,} tokens, which {plan.operator} cannot "
            f"do. Lower max_new_tokens to {longest - width:,}, or use generation_loop(), which can."
        )
    if plan.encoder_takes_a_step and query.max_new_tokens < 2:
        raise Error("This BeamSearch needs two new tokens or more. Raise max_new_tokens, or use generation_loop().")
    if asked.min_length > length:
        raise Error(f"min_length comes to {asked.min_length} tokens, and the maximum to {length}. Change one of them.")
    token_scores = 4 * query.max_new_tokens * plan.vocab_size * plan.variant.output_token_scores
    if plan.has_beams and (needed := rows * asked.num_beams * (2 * length**2 + token_scores)) > _MOST_WORKING_BYTES:
        raise Error(
            f"BeamSearch would set aside {format_bytes(needed)} at its start, and the limit is "
            f"{format_bytes(_MOST_WORKING_BYTES)}. Lower max_new_tokens or num_beams, or pass fewer prompts."
        )


def _prompts(plan: Plan, query: SearchCall, inputs: Mapping[str, ir.Value]) -> dict[str, Any]:
    form = plan.contracts.form
    if form != "gpt" and not query.prompt_mask.all():
        raise Error("BeamSearch takes no decoder_attention_mask. Give prompts of one length, or use generation_loop().")
    if form == "whisper":
        return {"input_features": query.source, "decoder_input_ids": query.prompt}
    if form == "t5" and (query.prompt != plan.start).any() | (query.prompt.shape[1] > 1):
        raise Error(
            f"BeamSearch starts this decoder from token {plan.start}, and ignores decoder_input_ids and any other "
            "decoder_start_token_id. Leave them out, or use generation_loop()."
        )
    ids, mask = (query.prompt, query.prompt_mask) if query.source is None else (query.source, query.source_mask)
    mask = np.ones_like(ids) if mask is None else mask
    if "attention_mask" not in inputs and not is_mask_derivable(plan, ids, mask):
        raise Error(
            f"This file has no attention_mask, and cannot tell from token {plan.padding} where these prompts are "
            "padded. Apply generation_op without custom_attention_mask=False."
        )
    return {"input_ids": ids, "attention_mask": mask}


def is_mask_derivable(plan: Plan, ids: np.ndarray, mask: np.ndarray) -> bool:
    """Whether the file arrives at `mask` when it is given none."""
    is_padded_after_text = (np.diff(mask.astype(np.int64)) < 0).any()
    return np.array_equal(mask, ids != plan.padding) and not (plan.pads_with_end_token and is_padded_after_text)


def _numbers(asked: Settings, query: SearchCall) -> dict[str, Any]:
    own = {"max_length": query.prompt.shape[1] + query.max_new_tokens, "seed": query.seed % SEEDS}
    return {name: [value] for name, value in {**asked.model_dump(), **own}.items()}


def _masks(plan: Plan, asked: Settings, query: SearchCall, inputs: Mapping[str, ir.Value]) -> dict[str, np.ndarray]:
    per_row = (len(query.prompt), plan.vocab_size)
    masks = dict(zip(MASKS, (np.ones(plan.vocab_size), np.ones(per_row), np.zeros(per_row)), strict=True))
    for name in set(MASKS) & query.settings.keys():
        if name not in inputs:
            raise Error(f"This file has no input {name}. Apply generation_op({name}=True).")
        given = cast_safely(name, query.settings[name], np.int32)
        if given.shape != masks[name].shape:
            raise Error(f"{name} has the shape {given.shape}, and needs {masks[name].shape}.")
        masks[name] = given.copy()
    bans = {
        "vocab_mask": ("suppress_tokens and bad_words_ids", asked.banned, plan.settings.banned),
        "prefix_vocab_mask": (
            "begin_suppress_tokens",
            set(asked.begin_suppress_tokens),
            set(plan.settings.begin_suppress_tokens),
        ),
    }
    for name, (setting, wanted, held) in bans.items():
        if held - wanted or (wanted - held and name not in inputs):
            raise Error(
                f"The tokens of {setting} are fixed in this file. Apply generation_op with those that you want, or "
                f"with {name}=True to add some in each call."
            )
        masks[name][..., [token for token in wanted - held if token < plan.vocab_size]] = 0
    if not masks["vocab_mask"].any() or not (masks["prefix_vocab_mask"] * masks["vocab_mask"]).any(axis=1).all():
        raise Error("vocab_mask and prefix_vocab_mask leave no token to generate. In them, 1 allows a token.")
    return masks


def _without_sampling(engine: Engine) -> Engine:
    """The same subgraphs under `GreedySearch`, which is what parity can compare token by token."""
    model = snapshot(engine.bundle[MODEL])
    search = next(node for node in model.graph if node.op_type == "Sampling")
    search.op_type = "GreedySearch"
    search.resize_inputs(_GREEDY_INPUTS)
    for name in search.attributes.keys() - set(_GREEDY_ATTRIBUTES):
        del search.attributes[name]
    return Engine(replace(engine.bundle, parts={MODEL: model}), engine.runtime_options)


def _found(plan: Plan, asked: Settings, query: SearchCall, outputs: Mapping[str, np.ndarray]) -> SearchOutput:
    """The file fills its rows up to `max_length`, and transformers only up to the longest."""
    width = query.prompt.shape[1]
    sequences = outputs["sequences"].reshape(-1, width + query.max_new_tokens).astype(np.int64)
    is_end = np.isin(sequences, plan.ends) & (np.arange(sequences.shape[1]) >= width)
    is_after = is_end.cumsum(axis=1) > is_end
    if plan.ends:
        # transformers' beam search takes a pad token of 0 for none.
        padding = (asked.pad_token_id or None) if asked.num_beams > 1 else asked.pad_token_id
        sequences[is_after] = asked.eos_token_id[0] if padding is None else padding
    length = int((~is_after).sum(axis=1).max())
    totals = outputs.get("sequences_scores") if asked.num_beams > 1 else None
    steps = outputs["scores"][: length - width] if query.settings.get("output_scores") else None
    return SearchOutput(
        sequences[:, :length],
        None if totals is None else totals.ravel(),
        None if steps is None else steps.reshape(len(steps), -1, plan.vocab_size),
    )
