"""What the step says of its file: where it still differs from transformers, and how to run it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.surgery.search_op.plan import Plan

_EXAMPLE_IDS = [5, 6, 7]
_EXAMPLE_NEW_TOKENS = 20


def differences(plan: Plan) -> Iterator[str]:
    settings, variant = plan.settings, plan.variant
    if plan.has_beams:
        yield (
            "BeamSearch differs from transformers in its length_penalty, which counts the prompt and its padding, and "
            "not the end token. The file scores and ranks the finished beams as transformers does, but a beam that the "
            "operator has dropped by then is lost, as are a row's unfinished beams if it stops on the very last step. "
            "generation_loop() is exact."
        )
    if plan.has_beams and not settings.early_stopping:
        yield (
            "With early_stopping=False, BeamSearch may stop at another step than transformers, and a row's result can "
            "depend on its place in the batch. With early_stopping=True the tokens seldom differ."
        )
    if plan.contracts.form != "gpt":
        yield (
            "With num_beams=1 the tokens are transformers' greedy ones, unless there is a repetition_penalty: "
            "BeamSearch applies that to log-probabilities, and a greedy search to logits."
        )
    if plan.contracts.form == "gpt" and not plan.hides_padding:
        yield "With no_repeat_ngram_size, a repetition_penalty also hits the pad token of a padded prompt."
    if plan.contracts.form == "whisper":
        yield (
            "The file detects no language and sets no timestamps. Its prompt is the optional input decoder_input_ids, "
            f"by default for language={settings.language or 'en'!r}."
        )
    if plan.vocab_size < plan.facts.vocab_size:
        yield f"The logits are cut to vocab_size={plan.vocab_size}, while transformers also weighs the later tokens."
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
    feeds = [f'    "{value.name}": {_example(plan, value)},' for value in required_inputs(graph)]
    return "\n".join(
        [
            "import numpy as np",
            "import onnxruntime as ort",
            "",
            f'session = ort.InferenceSession("model.onnx", providers=["{provider}ExecutionProvider"])',
            "feeds = {",
            *feeds,
            "}",
            'sequences = session.run(["sequences"], feeds)[0]',
        ]
    )


def _example(plan: Plan, value: ir.Value) -> str:
    settings, name = plan.settings, name_of(value)
    dtype = "np.float32" if value.dtype == ir.DataType.FLOAT else "np.int32"
    width = {"gpt": len(_EXAMPLE_IDS), "t5": 1, "whisper": 4}[plan.contracts.form]
    new = settings.max_new_tokens or _EXAMPLE_NEW_TOKENS
    longest = width + new if settings.max_new_tokens or not settings.max_length else settings.max_length
    shortest = settings.min_length if settings.min_new_tokens is None else width + settings.min_new_tokens
    ids = {"input_ids": _EXAMPLE_IDS, "attention_mask": [1] * len(_EXAMPLE_IDS)}
    numbers = {**settings.model_dump(), **ids, "max_length": longest, "min_length": min(shortest, longest), "seed": 1}
    if name in numbers:
        return f"np.array([{numbers[name]}], {dtype})"
    shape = tuple(dim if isinstance(dim, int) else 1 for dim in dims_of(value) or [])
    return f"np.{'ones' if name.endswith('vocab_mask') else 'zeros'}({shape}, {dtype})"
