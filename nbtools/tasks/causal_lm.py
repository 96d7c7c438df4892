"""A causal language model: a decoder that continues a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.generation.streaming import TextBuffer
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.layout import get_capacity
from nbtools.tasks.accepted_inputs import AcceptedInputs, InputKind, TensorInput, has_chat_template
from nbtools.tasks.self_calibration import sample_texts
from nbtools.tasks.task import Keywords
from nbtools.tasks.text_generation import TextGenerationTask

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator

_ANSWER_TOKENS = 512


class CausalLMTask(TextGenerationTask):
    """A decoder-only language model."""

    @property
    def input_kind(self) -> InputKind:
        return "text"

    def describe_accepted_inputs(self, bundle: Bundle) -> AcceptedInputs:
        accepted = super().describe_accepted_inputs(bundle)
        return replace(accepted, is_chat=bool(accepted.kind) and has_chat_template(self.start.assets))

    def _list_tensor_inputs(self, bundle: Bundle) -> list[TensorInput]:
        shape = "batch_size", "sequence_length"
        return [TensorInput.of("input_ids", "int64", shape), TensorInput.of("attention_mask", "int64", shape, True)]

    def choose_answer_length(self, bundle: Bundle, chat: Sequence[Keywords]) -> int:
        request = self.generator.request(bundle.inside, chat, {"max_new_tokens": 1})
        from nbtools.parity.text.in_graph import get_max_new_tokens

        taken = request.inputs["input_ids"].shape[1]
        longest = get_capacity(bundle.inside).longest(self.start.text_spec.declared_positions)
        limits = _ANSWER_TOKENS, None if longest is None else longest - taken, get_max_new_tokens(bundle, taken)
        if (length := min(each for each in limits if each is not None)) < 1:
            raise Error(f"The chat has {taken:,} tokens, which leaves no room for an answer. Start a new one.")
        return length

    def create_streamer(self, bundle: Bundle) -> TextBuffer | None:
        uses_beams = (self.configs.generation.num_beams or 1) > 1
        return None if bundle.search or uses_beams else TextBuffer(self.configs.tokenizer)

    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        preload("nbtools.evaluation.text")
        from nbtools.evaluation.text import DecoderEvaluator

        return DecoderEvaluator(job, self.generator, reference)

    def create_generator(self, spec: TextSpec) -> Generator:
        preload("nbtools.generation.generator")
        from nbtools.generation.generator import Generator

        return Generator(spec, self.configs)

    def generate_calibration(self, bundle: Bundle) -> CalibrationSet | None:
        """A multimodal model gets the built-in samples instead, which also reach its encoder."""
        if self.media_kind:
            return None
        tokenizer = self.configs.tokenizer if bundle.assets else None
        data = self.prepare_calibration(bundle, sample_texts(bundle, tokenizer, self._find_window_length(bundle)))
        return replace(data, description=f"{data.description} that the model generated")
