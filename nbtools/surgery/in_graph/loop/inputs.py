"""The inputs of a `generation_loop` file, and the checks that it runs on them before the loop starts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.data.inputs import cast_safely
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import BOOL, FLOAT, INT64, Dims, Symbol, constant, graph_input, op, section
from nbtools.surgery.in_graph import guards
from nbtools.surgery.in_graph.guards import Rule, Rules
from nbtools.surgery.in_graph.hooks import LoopInputs, SettingInputs
from nbtools.surgery.in_graph.loop.settings import MOST_ROWS, LoopSettings
from nbtools.surgery.in_graph.tensors import size

EARLY_STOPPING = {False: 0, True: 1, "never": 2}
"""How the input `early_stopping` encodes transformers' three values."""

_COMMON_INPUTS = {
    "min_length": INT64,
    "min_new_tokens": INT64,
    "repetition_penalty": FLOAT,
    "no_repeat_ngram_size": INT64,
    "eos_token_id": INT64,
    "pad_token_id": INT64,
    "suppress_tokens": INT64,
    "begin_suppress_tokens": INT64,
    "forced_bos_token_id": INT64,
    "forced_eos_token_id": INT64,
    "output_scores": BOOL,
}
_BEAM_INPUTS = {"num_beams": INT64, "num_return_sequences": INT64, "length_penalty": FLOAT, "early_stopping": INT64}
_SAMPLING_INPUTS = {
    "do_sample": BOOL,
    "num_return_sequences": INT64,
    "temperature": FLOAT,
    "top_k": INT64,
    "top_p": FLOAT,
    "seed": INT64,
}
# Larger than any real limit on a length, and small enough that adding to it cannot overflow.
_LENGTH_CAP = 2**40


def encode_settings(settings: LoopSettings, has_beams: bool, do_sample: bool) -> dict[str, np.ndarray]:
    """Convert `settings` into an array for each optional input that a file with this kind of search has."""
    types = {**_COMMON_INPUTS, **(_BEAM_INPUTS if has_beams else {}), **(_SAMPLING_INPUTS if do_sample else {})}
    values = {**dict(settings), "early_stopping": EARLY_STOPPING[settings.early_stopping]}
    return {name: cast_safely(name, values[name], dtype.numpy()) for name, dtype in types.items()}


def list_model_inputs(bundle: Bundle) -> dict[str, tuple[ir.DataType, Dims]]:
    """List the types and shapes of the model's main input and, if it has one, its attention mask."""
    spec = bundle.text_spec.encoder_input
    if not spec:
        return dict.fromkeys(("input_ids", "attention_mask"), (INT64, ["batch", "length"]))
    part = bundle.part_with(Role.ENCODER_INPUT)
    (value,) = (value for value in bundle[part].graph.inputs if value.name in bundle.named(part, Role.ENCODER_INPUT))
    dims = ["batch", *(dim if isinstance(dim, int) else "length" for dim in (dims_of(value) or [])[1:])]
    mask = {"attention_mask": (INT64, dims[:2])} if spec.is_masked else {}
    return {spec.name: (INT64 if spec.vocab_size else FLOAT, dims), **mask}


@section("decoder_prompt")
def declare_inputs(bundle: Bundle, settings: LoopSettings, decoder_prompt: list[int] | None) -> LoopInputs:
    """Add the file's inputs. `decoder_prompt` is the default of an encoder-decoder's `decoder_input_ids`."""
    main, *masks = (graph_input(name, dtype, dims) for name, (dtype, dims) in list_model_inputs(bundle).items())
    setting_inputs = {"max_new_tokens": graph_input("max_new_tokens", INT64, [])}
    for name, default in encode_settings(settings, settings.num_beams > 1, settings.do_sample).items():
        dims = [f"{name}_count"] * default.ndim
        setting_inputs[name] = graph_input(name, ir.DataType.from_numpy(default.dtype), dims, default)
    if decoder_prompt is None:
        return LoopInputs(None, None, main, masks[0], setting_inputs)
    prompt = _declare_prompt_input("decoder_input_ids", decoder_prompt)
    prompt = op.Expand(prompt, op.Concat(op.Shape(main, end=1), [1], axis=0))
    has_mask = bool(bundle.named(bundle.decoder, Role.MASK))
    prompt_mask = op.Expand(_declare_prompt_input("decoder_attention_mask", [1]) if has_mask else 1, op.Shape(prompt))
    return LoopInputs(main, masks[0] if masks else None, prompt, prompt_mask, setting_inputs)


def _declare_prompt_input(name: str, default: list[int]) -> Symbol:
    """Add an optional input that has a row for each input of the batch, or a single row for all."""
    return graph_input(name, INT64, [f"{name}_rows", f"{name}_length"], [default])


@section("checks")
def validate_inputs(inputs: LoopInputs, bundle: Bundle, lowest_id: int, imitates_cache: bool) -> LoopInputs:
    """Add the checks, and return copies of the inputs that depend on them, so that no work starts on bad inputs.

    Args:
        inputs: The inputs of the file.
        bundle: The model's graphs.
        lowest_id: The lowest token id that the prompt may hold.
        imitates_cache: Whether the decoder has no KV cache while the settings ask for the tokens of one that has.
    """
    spec = bundle.text_spec
    rules = [
        *_require_valid_prompts(inputs, spec, lowest_id),
        *_require_valid_settings(inputs.settings),
        *_require_verified_sizes(inputs, spec),
        *guards.require_short_right_padding(inputs.prompt_mask, bundle),
    ]
    if imitates_cache and spec.rope_changes_after:
        rules.append(_require_constant_rope(inputs, spec, spec.rope_changes_after))
    # Adding this zero makes a value wait for the checks.
    zero = op.Squeeze(guards.enforce_rules(constant([0]), rules))
    counts = {name: value + zero for name, value in inputs.settings.items() if name.startswith(("num_", "max_"))}
    if inputs.encoder_input is not None:
        inputs = replace(inputs, encoder_input=inputs.encoder_input + zero.to(inputs.encoder_input.dtype))
    return replace(inputs, prompt=inputs.prompt + zero, settings={**inputs.settings, **counts})


def _require_valid_prompts(inputs: LoopInputs, spec: TextSpec, lowest_id: int) -> Rules:
    if spec.encoder_input and inputs.encoder_input is not None:
        yield from guards.require_valid_input("the source", inputs.encoder_input, spec.encoder_input.vocab_size)
        if inputs.encoder_mask is not None:
            yield from guards.require_valid_mask("the source", inputs.encoder_mask, inputs.encoder_input)
    yield from guards.require_valid_input("the prompt", inputs.prompt, spec.vocab_size, lowest_id)
    yield from guards.require_valid_mask("the prompt", inputs.prompt_mask, inputs.prompt)
    if spec.has_position_table and spec.declared_positions:
        lengths = op.ReduceSum(inputs.prompt_mask, [1])
        new_tokens = inputs.settings["max_new_tokens"]
        yield guards.require_enough_positions("max_new_tokens", lengths, new_tokens, spec.declared_positions)


def _require_valid_settings(settings: SettingInputs) -> Rules:
    for name in ("max_new_tokens", "repetition_penalty", "temperature"):
        if name in settings:
            yield f"{name} must be above 0", ~(settings[name] > 0)
    if "num_beams" in settings:
        num_beams = settings["num_beams"]
        yield guards.require_range("num_beams", num_beams, 2, MOST_ROWS)
        yield guards.require_range("num_return_sequences", settings["num_return_sequences"], 1, num_beams, "num_beams")
        yield guards.require_range("early_stopping", settings["early_stopping"], 0, 2)
    elif "num_return_sequences" in settings:
        yield guards.require_range("num_return_sequences", settings["num_return_sequences"], 1, MOST_ROWS)
    if "do_sample" in settings:
        yield "top_k must be 0 or more", settings["top_k"] < 0
        yield guards.require_range("top_p", settings["top_p"], 0, 1)


def _require_verified_sizes(inputs: LoopInputs, spec: TextSpec) -> Rules:
    settings = inputs.settings
    rows = size(inputs.prompt, 0) * settings.get("num_beams", settings.get("num_return_sequences", constant(1)))
    length = size(inputs.prompt, 1) + op.Min(settings["max_new_tokens"], _LENGTH_CAP) - 1
    return guards.require_verified_sizes(spec, rows, length, inputs.encoder_input)


def _require_constant_rope(inputs: LoopInputs, spec: TextSpec, threshold: int) -> Rule:
    """Refuse a text during which the RoPE frequencies change.

    A KV cache keeps each key under the frequencies of its own step, and a pass over the whole text cannot imitate that.
    """
    prompt_length = size(inputs.prompt, 1)
    new_tokens = inputs.settings["max_new_tokens"]
    longest = prompt_length
    if spec.generate_positions == "mask":
        longest = op.ReduceMax(op.ReduceSum(inputs.prompt_mask, [1]), keepdims=0)
    differs = (new_tokens > 1) & (new_tokens > threshold + 1 - longest)
    if not spec.has_dynamic_rope:
        differs &= longest <= threshold
        if spec.rebuilds_cache_after == threshold:
            differs &= longest < prompt_length
    return f"without a KV cache, the text must end before the RoPE frequencies change at {threshold} tokens", differs
