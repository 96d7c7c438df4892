"""What a `generation_op` step tells the user: where its file differs from transformers, and how to run it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.surgery.in_graph.assembly import LengthLimit, choose_default_length
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan

_EXAMPLE_IDS = [5, 6, 7]


def describe_search_differences(plan: OperatorPlan, call: Mapping[str, Any] | None = None) -> Iterator[str]:
    """Describe why the search may find other tokens than transformers: in any call, or with the settings of `call`."""
    settings = plan.settings
    has_beams = has_one_beam = has_penalty = True
    if call is not None:
        has_beams = (call.get("num_beams") or 1) > 1
        has_one_beam = not has_beams
        has_penalty = call.get("repetition_penalty") not in (None, 1)
    if plan.has_beams and has_beams:
        yield (
            "BeamSearch differs from transformers in its length_penalty, which counts the prompt and its padding, and "
            "not the end token. The file scores and ranks the finished beams as transformers does, but a beam that the "
            "operator has dropped by then is lost, as are a row's unfinished beams if it stops on the very last step. "
            "generation_loop() is exact."
        )
    if plan.has_beams and has_beams and not settings.early_stopping:
        yield (
            "With early_stopping=False, BeamSearch may stop at another step than transformers, and a row's result can "
            "depend on its place in the batch. With early_stopping=True the tokens seldom differ."
        )
    if plan.model_type.has_encoder and has_one_beam and has_penalty:
        yield (
            "With num_beams=1 the tokens are transformers' greedy ones, unless there is a repetition_penalty: "
            "BeamSearch applies that to log-probabilities, and a greedy search to logits."
        )
    if not plan.model_type.has_encoder and not plan.hides_padding and has_penalty:
        yield "With no_repeat_ngram_size, a repetition_penalty also hits the pad token of a padded prompt."
    if plan.vocab_size < plan.spec.vocab_size:
        yield f"The logits are cut to vocab_size={plan.vocab_size}, while transformers also weighs the later tokens."


def write_notes(plan: OperatorPlan) -> Iterator[str]:
    """Write a note on each difference from transformers, and on each limit, that applies to this file."""
    variant = plan.variant
    yield from describe_search_differences(plan)
    if not plan.model_type.has_encoder and plan.pads_with_end_token and not variant.custom_attention_mask:
        yield (
            f"Token {plan.pad_token_id} both pads and ends a text. Without an attention_mask the file takes it for "
            "padding at the start of a prompt, where transformers would read it, and fails if it comes later."
        )
    if threshold := plan.spec.rebuilds_cache_after:
        yield (
            f"The model rebuilds its KV cache once a text passes {threshold:,} tokens. {plan.operator} cannot, so the "
            "file refuses a call that could cross that length. generation_loop() has no such limit."
        )
    yield from plan.hooks.describe_operator_differences(plan.decoder_prompt)
    if variant.output_token_scores:
        yield "Each entry of scores includes the score of its beam so far, which transformers' scores leave out."
    if plan.operator == "Sampling":
        yield "Sampling draws other random numbers than PyTorch, so a seed gives another text than it does there."
    if plan.top_k:
        yield (
            f"top_k={plan.top_k} is applied before repetition_penalty and no_repeat_ngram_size, and in transformers "
            "after them. With either of those the distribution differs, unless top_k=0."
        )
    if plan.weight_placement == "separate" and (variant.init_decoder or variant.masked_attention):
        yield "Each of the two subgraphs holds its own copy of the weights."
    if variant.device == "cuda":
        yield "This form is meant for a GPU, and nbtools' own tests have never run on one."
    if reason := plan.explain_gpu_requirement():
        yield f"Do not run it on a CPU: {reason}."


def write_snippet(plan: OperatorPlan, graph: ir.Graph) -> str:
    """Write Python code that runs the saved file, whose main graph is `graph`, using only ONNX Runtime and NumPy."""
    provider = "CUDA" if plan.variant.device == "cuda" else "CPU"
    required = required_inputs(graph)
    fed = [value for value in graph.inputs if value in required or value.name == "attention_mask"]
    variables = {
        "input_ids": f"np.array([{_EXAMPLE_IDS}], np.int32)  # from the tokenizer",
        "attention_mask": "np.ones(input_ids.shape, np.int32)  # likewise, with 0 for padding",
        "input_features": f"{_write_example(plan, fed[0])}  # {plan.hooks.features_comment}",
    }
    feeds = {value.name: value.name if value.name in variables else _write_example(plan, value) for value in fed}
    lines = [
        "import numpy as np",
        "import onnxruntime as ort",
        "",
        f'session = ort.InferenceSession("model.onnx", providers=["{provider}ExecutionProvider"])',
        *(f"{name} = {variables[name]}" for name in feeds if name in variables),
        "feeds = {",
        *(f'    "{name}": {expression},' for name, expression in feeds.items()),
        "}",
        'sequences = session.run(["sequences"], feeds)[0]',
    ]
    return "\n".join(lines)


def _write_example(plan: OperatorPlan, value: ir.Value) -> str:
    """Write an expression for an example of the input `value`."""
    name = name_of(value)
    dtype = "np.float32" if value.dtype == ir.DataType.FLOAT else "np.int32"
    numbers = {**plan.settings.model_dump(), **_write_lengths(plan), "seed": 1}
    if name in numbers:
        return f"np.array([{numbers[name]}], {dtype})"
    shape = tuple(dim if isinstance(dim, int) else 1 for dim in dims_of(value) or [])
    return f"np.{'ones' if name.endswith('vocab_mask') else 'zeros'}({shape}, {dtype})"


def _write_lengths(plan: OperatorPlan) -> dict[str, str]:
    """Write the `max_length` and `min_length` that `generate` would choose, as expressions that hold for any prompt."""
    settings = plan.settings
    prompt_length = len(plan.decoder_prompt or _EXAMPLE_IDS)
    includes_prompt = plan.hooks.max_length_includes_prompt
    longest = choose_default_length(settings.model_dump(), plan.spec, prompt_length, includes_prompt)
    if longest.total(prompt_length) > (allowed := plan.find_max_length(prompt_length)):
        longest = LengthLimit(allowed, includes_prompt=True)
    shortest = LengthLimit(settings.min_length, includes_prompt=True)
    if settings.min_new_tokens is not None:
        shortest = LengthLimit(settings.min_new_tokens, includes_prompt=False)
    shortest = min(shortest, longest, key=lambda limit: limit.total(prompt_length))

    def write(limit: LengthLimit) -> str:
        is_relative = not plan.model_type.has_encoder and not limit.includes_prompt
        return f"input_ids.shape[1] + {limit.tokens}" if is_relative else str(limit.total(prompt_length))

    return {"max_length": write(longest), "min_length": write(shortest)}
