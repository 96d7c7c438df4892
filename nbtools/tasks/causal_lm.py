"""A causal language model: a decoder that continues a prompt."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.runtime.calibration import CalibrationSet
from nbtools.tasks.self_calibration import sample_texts
from nbtools.tasks.task import InputKind
from nbtools.tasks.text_generation import TextGenerationTask

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator


class CausalLMTask(TextGenerationTask):
    """A decoder-only language model."""

    @property
    def input_kind(self) -> InputKind:
        return "text"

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
