"""What the step says of its file: where it still differs from transformers, and how to run it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.models.whisper.prompt import FEATURES_COMMENT
from nbtools.surgery.in_graph.lengths import LengthLimit, default_length
from nbtools.surgery.in_graph.search_op.plan import Plan

_EXAMPLE_IDS = [5, 6, 7]


def search_differences(plan: Plan, call: Mapping[str, Any] | None = None) -> Iterator[str]:
    """Where the search may find other tokens than transformers': in any call, or in one with these settings."""
    settings = plan.settings
    has_beams = has_one_beam = has_penalty = True
    if call is not None:
        has_beams = (call.get("num_beams") or 1) > 1
        has_one_beam, has_penalty = not has_beams, call.get("repetition_penalty") not in (None, 1)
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
    if plan.contracts.form != "gpt" and has_one_beam and has_penalty:
        yield (
            "With num_beams=1 the tokens are transformers' greedy ones, unless there is a repetition_penalty: "
            "BeamSearch applies that to log-probabilities, and a greedy search to logits."
        )
    if plan.contracts.form == "gpt" and not plan.hides_padding and has_penalty:
        yield "With no_repeat_ngram_size, a repetition_penalty also hits the pad token of a padded prompt."
    if plan.vocab_size < plan.spec.vocab_size:
        yield f"The logits are cut to vocab_size={plan.vocab_size}, while transformers also weighs the later tokens."


def differences(plan: Plan) -> Iterator[str]:
    variant, form = plan.variant, plan.contracts.form
    yield from search_differences(plan)
    if form == "gpt" and plan.pads_with_end_token and not variant.custom_attention_mask:
        yield (
            f"Token {plan.padding} both pads and ends a text. Without an attention_mask the file takes it for padding "
            "at the start of a prompt, where transformers would read it, and fails if it comes later."
        )
    if threshold := plan.spec.rebuilds_cache_after:
        yield (
            f"The model rebuilds its KV cache once a text passes {threshold:,} tokens. {plan.operator} cannot, so the "
            "file refuses a call that could cross that length. generation_loop() has no such limit."
        )
    if form == "whisper":
        language = "the language that it detects" if plan.detects_language else "a fixed language"
        yield (
            f"The prompt is the optional input decoder_input_ids, by default with {language}. The file searches once: "
            "it returns different beams where transformers repeats the best one, and if the model emits two timestamps "
            "in a row, it does not decode the audio after them again, as transformers and generate() do."
        )
    if variant.output_token_scores:
        yield "Each entry of scores includes the score of its beam so far, which transformers' scores leave out."
    if plan.operator == "Sampling":
        yield "Sampling draws other random numbers than PyTorch, so a seed gives another text than it does there."
    if plan.top_k:
        yield (
            f"top_k={plan.top_k} is applied before repetition_penalty and no_repeat_ngram_size, and in transformers "
            "after them. With either of those the distribution differs, unless top_k=0."
        )
    if plan.weights == "separate" and (variant.init_decoder or variant.masked_attention):
        yield "Each of the two subgraphs holds its own copy of the weights."
    if variant.device == "cuda":
        yield "This form is meant for a GPU, and nbtools' own tests have never run on one."
    if reason := needs_gpu(plan):
        yield f"Do not run it on a CPU: {reason}."


def needs_gpu(plan: Plan) -> str | None:
    if plan.has_beams and plan.variant.shared_buffer:
        return "BeamSearch does not reorder a shared buffer there, and returns wrong tokens"
    if plan.variant.shared_buffer and plan.outer_reads:
        return f"{plan.operator} fails there if a subgraph with a shared buffer reads the main graph"
    if plan.contracts.dtype != ir.DataType.FLOAT:
        return f"{plan.operator} has no float16 kernel there"
    return None


def snippet(plan: Plan, graph: ir.Graph) -> str:
    provider = "CUDA" if plan.variant.device == "cuda" else "CPU"
    required = required_inputs(graph)
    fed = [value for value in graph.inputs if value in required or value.name == "attention_mask"]
    variables = {
        "input_ids": f"np.array([{_EXAMPLE_IDS}], np.int32)  # from the tokenizer",
        "attention_mask": "np.ones(input_ids.shape, np.int32)  # likewise, with 0 for padding",
        "input_features": f"{_example(plan, fed[0])}  # {FEATURES_COMMENT}",
    }
    return "\n".join(
        [
            "import numpy as np",
            "import onnxruntime as ort",
            "",
            f'session = ort.InferenceSession("model.onnx", providers=["{provider}ExecutionProvider"])',
            *(f"{value.name} = {variables[name_of(value)]}" for value in fed if value.name in variables),
            "feeds = {",
            *(f'    "{each.name}": {each.name if each.name in variables else _example(plan, each)},' for each in fed),
            "}",
            'sequences = session.run(["sequences"], feeds)[0]',
        ]
    )


def _example(plan: Plan, value: ir.Value) -> str:
    name, dtype = name_of(value), "np.float32" if value.dtype == ir.DataType.FLOAT else "np.int32"
    numbers = {**plan.settings.model_dump(), **_lengths(plan), "seed": 1}
    if name in numbers:
        return f"np.array([{numbers[name]}], {dtype})"
    shape = tuple(dim if isinstance(dim, int) else 1 for dim in dims_of(value) or [])
    return f"np.{'ones' if name.endswith('vocab_mask') else 'zeros'}({shape}, {dtype})"


def _lengths(plan: Plan) -> dict[str, str]:
    """Those of `generate`, as expressions that also hold for another prompt than the example's."""
    settings, form = plan.settings, plan.contracts.form
    width = {"gpt": len(_EXAMPLE_IDS), "t5": 1, "whisper": len(plan.prompt)}[form]
    longest = default_length(settings.model_dump(), plan.spec, width)
    if longest.total(width) > (most := min(plan.longest, plan.longest_with_cache(width) or plan.longest)):
        longest = LengthLimit(most, includes_prompt=True)
    shortest = LengthLimit(settings.min_length, includes_prompt=True)
    if settings.min_new_tokens is not None:
        shortest = LengthLimit(settings.min_new_tokens, includes_prompt=False)
    shortest = min(shortest, longest, key=lambda limit: limit.total(width))

    def as_code(limit: LengthLimit) -> str:
        is_relative = form == "gpt" and not limit.includes_prompt
        return f"input_ids.shape[1] + {limit.tokens}" if is_relative else str(limit.total(width))

    return {"max_length": as_code(longest), "min_length": as_code(shortest)}
