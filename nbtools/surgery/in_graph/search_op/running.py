"""Runs a call of `generate` on a `generation_op` file, and refuses what the file cannot honour."""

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
from nbtools.runtime.in_graph_search import SearchCall, SearchOutput, register_caller, run_file
from nbtools.surgery.in_graph.search_op.inputs import SEED_MODULUS
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.search_op.settings import OperatorSettings, validate_settings

MASK_INPUTS = ("vocab_mask", "prefix_vocab_mask", "presence_mask")

_MAX_WORKING_BYTES = 4e9
_GREEDY_INPUT_COUNT = 7
_GREEDY_ATTRIBUTES = ("decoder", "init_decoder", "model_type", "eos_token_id", "pad_token_id", "no_repeat_ngram_size")


@register_caller("generation_op", keywords=MASK_INPUTS)
def run_operator(engine: Engine, call: SearchCall) -> SearchOutput:
    """Run one call of `generate` on the file in `engine`."""
    plan = OperatorPlan.from_single_file(engine.bundle)
    _check_device(plan, engine)
    feeds = build_feeds(engine.bundle, call)
    requested = validate_settings(call.settings, plan.saved_settings)
    if plan.operator == "Sampling" and not requested.do_sample:
        engine = _build_greedy_engine(engine)
    return _convert_outputs(plan, requested, call, run_file(engine, feeds))


def detect_language(engine: Engine, features: np.ndarray, start: int) -> np.ndarray:
    """Return the token that the file predicts for the placeholder in its default prompt, for each row of `features`."""
    plan = OperatorPlan.from_single_file(engine.bundle)
    if not plan.has_placeholder:
        raise Error("This file was made for one language, and detects none. Pass language=, or apply generation_op().")
    _check_device(plan, engine)
    values = {
        "input_features": features,
        "max_length": [len(plan.decoder_prompt) + 2],
        "min_length": [0],
        "vocab_mask": np.ones(plan.vocab_size),
        "prefix_vocab_mask": np.ones((len(features), plan.vocab_size)),
    }
    inputs = {name_of(value): value.dtype for value in required_inputs(engine.bundle[MODEL].graph)}
    feeds = {name: np.asarray(values.get(name, [1]), dtype.numpy()) for name, dtype in inputs.items() if dtype}
    return run_file(engine, feeds)["sequences"][:, 0, 1].astype(np.int64)


def _check_device(plan: OperatorPlan, engine: Engine) -> None:
    if (reason := plan.explain_gpu_requirement()) and engine.runtime_options.device == "cpu":
        raise Error(f"This file cannot run on a CPU: {reason}. Use configure(device='cuda'), or undo generation_op.")


def build_feeds(bundle: Bundle, call: SearchCall) -> dict[str, np.ndarray]:
    """Check `call` against the file, and build an array for each of the file's inputs, in their order."""
    plan = OperatorPlan.from_single_file(bundle)
    requested = validate_settings(call.settings, plan.saved_settings)
    _check_fixed_settings(plan, requested, call)
    _check_size(plan, requested, call)
    inputs = {name_of(value): value for value in bundle[MODEL].graph.inputs}
    values = {
        **_build_prompt_feeds(plan, call, inputs),
        **_build_setting_feeds(requested, call),
        **_build_mask_feeds(plan, requested, call, inputs),
    }
    return {name: cast_safely(name, values[name], value.dtype.numpy()) for name, value in inputs.items() if value.dtype}


def _check_fixed_settings(plan: OperatorPlan, requested: OperatorSettings, call: SearchCall) -> None:
    """Refuse a call that changes a setting which is an attribute of the operator, or which chose the operator."""
    fixed = ["eos_token_id", "no_repeat_ngram_size"]
    fixed += ["do_sample", "temperature", "top_k", "top_p"] * requested.do_sample
    fixed += ["early_stopping" if plan.has_beams else "num_beams"] * (requested.num_beams > 1)
    for name in fixed:
        if (wanted := getattr(requested, name)) != (built_in := getattr(plan.settings, name)):
            raise Error(
                f"{name} is fixed in this file, at {built_in!r}. "
                f"For another value, apply generation_op({name}={wanted!r})."
            )
    if call.settings.get("output_scores") and not plan.variant.output_token_scores:
        raise Error("output_scores needs BeamSearch's third output. Apply generation_op(output_token_scores=True).")


def _check_size(plan: OperatorPlan, requested: OperatorSettings, call: SearchCall) -> None:
    """Refuse lengths that the operator cannot run, or for which it would allocate too much memory."""
    rows, prompt_length = call.prompt.shape
    length = prompt_length + call.max_new_tokens
    if length > plan.operator_max_length:
        raise Error(
            f"{plan.operator} stops at {plan.operator_max_length:,} tokens, and this call has {length:,}. "
            "Lower max_new_tokens."
        )
    if (longest := plan.find_rebuild_limit(prompt_length)) and length > longest:
        raise Error(
            f"This model rebuilds its KV cache once a text passes {longest - 1:,} tokens, which {plan.operator} cannot "
            f"do. Lower max_new_tokens to {longest - prompt_length:,}, or use generation_loop(), which can."
        )
    if plan.encoder_runs_prefill and call.max_new_tokens < 2:
        raise Error("This BeamSearch needs two new tokens or more. Raise max_new_tokens, or use generation_loop().")
    if requested.min_length > length:
        raise Error(
            f"min_length comes to {requested.min_length} tokens, and the maximum to {length}. Change one of them."
        )
    score_bytes = 4 * call.max_new_tokens * plan.vocab_size * plan.variant.output_token_scores
    if plan.has_beams and (needed := rows * requested.num_beams * (2 * length**2 + score_bytes)) > _MAX_WORKING_BYTES:
        raise Error(
            f"BeamSearch would set aside {format_bytes(needed)} at its start, and the limit is "
            f"{format_bytes(_MAX_WORKING_BYTES)}. Lower max_new_tokens or num_beams, or pass fewer prompts."
        )


def _build_prompt_feeds(plan: OperatorPlan, call: SearchCall, inputs: Mapping[str, ir.Value]) -> dict[str, Any]:
    has_encoder = plan.model_type.has_encoder
    if has_encoder and not call.prompt_mask.all():
        raise Error("BeamSearch takes no decoder_attention_mask. Give prompts of one length, or use generation_loop().")
    if plan.model_type.reads_features:
        return {"input_features": call.source, "decoder_input_ids": call.prompt}
    if has_encoder and (call.prompt != plan.start_token_id).any() | (call.prompt.shape[1] > 1):
        raise Error(
            f"BeamSearch starts this decoder from token {plan.start_token_id}, and ignores decoder_input_ids and "
            "any other decoder_start_token_id. Leave them out, or use generation_loop()."
        )
    ids, mask = (call.prompt, call.prompt_mask) if call.source is None else (call.source, call.source_mask)
    mask = np.ones_like(ids) if mask is None else mask
    if "attention_mask" not in inputs and not is_mask_derivable(plan, ids, mask):
        raise Error(
            f"This file has no attention_mask, and cannot tell from token {plan.pad_token_id} where these prompts are "
            "padded. Apply generation_op without custom_attention_mask=False."
        )
    return {"input_ids": ids, "attention_mask": mask}


def is_mask_derivable(plan: OperatorPlan, ids: np.ndarray, mask: np.ndarray) -> bool:
    """Tell whether the file would derive `mask` from the pad tokens in `ids` if it were given no mask."""
    is_padded_after_text = (np.diff(mask.astype(np.int64)) < 0).any()
    return np.array_equal(mask, ids != plan.pad_token_id) and not (plan.pads_with_end_token and is_padded_after_text)


def _build_setting_feeds(requested: OperatorSettings, call: SearchCall) -> dict[str, Any]:
    derived = {"max_length": call.prompt.shape[1] + call.max_new_tokens, "seed": call.seed % SEED_MODULUS}
    return {name: [value] for name, value in {**requested.model_dump(), **derived}.items()}


def _build_mask_feeds(
    plan: OperatorPlan, requested: OperatorSettings, call: SearchCall, inputs: Mapping[str, ir.Value]
) -> dict[str, np.ndarray]:
    """Build the three masks from those that the call gives, and add the tokens that it suppresses."""
    per_row = (len(call.prompt), plan.vocab_size)
    masks = dict(zip(MASK_INPUTS, (np.ones(plan.vocab_size), np.ones(per_row), np.zeros(per_row)), strict=True))
    for name in set(MASK_INPUTS) & call.settings.keys():
        if name not in inputs:
            raise Error(f"This file has no input {name}. Apply generation_op({name}=True).")
        given = cast_safely(name, call.settings[name], np.int32)
        if given.shape != masks[name].shape:
            raise Error(f"{name} has the shape {given.shape}, and needs {masks[name].shape}.")
        masks[name] = given.copy()
    bans = {
        "vocab_mask": ("suppress_tokens and bad_words_ids", requested.banned, plan.settings.banned),
        "prefix_vocab_mask": (
            "begin_suppress_tokens",
            set(requested.begin_suppress_tokens),
            set(plan.settings.begin_suppress_tokens),
        ),
    }
    for name, (setting, wanted, built_in) in bans.items():
        if built_in - wanted or (wanted - built_in and name not in inputs):
            raise Error(
                f"The tokens of {setting} are fixed in this file. Apply generation_op with those that you want, or "
                f"with {name}=True to add some in each call."
            )
        masks[name][..., [token for token in wanted - built_in if token < plan.vocab_size]] = 0
    if not masks["vocab_mask"].any() or not (masks["prefix_vocab_mask"] * masks["vocab_mask"]).any(axis=1).all():
        raise Error("vocab_mask and prefix_vocab_mask leave no token to generate. In them, 1 allows a token.")
    return masks


def _build_greedy_engine(engine: Engine) -> Engine:
    """Replace `Sampling` with `GreedySearch` on the same subgraphs, which parity can compare token by token."""
    model = snapshot(engine.bundle[MODEL])
    search = next(node for node in model.graph if node.op_type == "Sampling")
    search.op_type = "GreedySearch"
    search.resize_inputs(_GREEDY_INPUT_COUNT)
    for name in search.attributes.keys() - set(_GREEDY_ATTRIBUTES):
        del search.attributes[name]
    return Engine(replace(engine.bundle, parts={MODEL: model}), engine.runtime_options)


def _convert_outputs(
    plan: OperatorPlan, requested: OperatorSettings, call: SearchCall, outputs: Mapping[str, np.ndarray]
) -> SearchOutput:
    """Pad and cut the outputs as transformers does. The file fills its rows up to `max_length`, not to the longest."""
    prompt_length = call.prompt.shape[1]
    sequences = outputs["sequences"].reshape(-1, prompt_length + call.max_new_tokens).astype(np.int64)
    is_eos = np.isin(sequences, plan.eos_token_ids) & (np.arange(sequences.shape[1]) >= prompt_length)
    is_after_eos = is_eos.cumsum(axis=1) > is_eos
    if plan.eos_token_ids:
        # transformers' beam search treats a pad token of 0 as unset.
        pad_token = (requested.pad_token_id or None) if requested.num_beams > 1 else requested.pad_token_id
        sequences[is_after_eos] = requested.eos_token_id[0] if pad_token is None else pad_token
    length = int((~is_after_eos).sum(axis=1).max())
    beam_scores = outputs.get("sequences_scores") if requested.num_beams > 1 else None
    step_scores = outputs["scores"][: length - prompt_length] if call.settings.get("output_scores") else None
    return SearchOutput(
        sequences[:, :length],
        None if beam_scores is None else beam_scores.ravel(),
        None if step_scores is None else step_scores.reshape(len(step_scores), -1, plan.vocab_size),
    )
