"""An encoder-decoder that generates text from text, audio or an image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import EncoderInputSpec, TextSpec
from nbtools.data.dummy_inputs import draw_encoder_input
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.graph.values import dims_of
from nbtools.runtime.decoder import EncoderState, encode
from nbtools.runtime.engine import Engine
from nbtools.tasks.accepted_inputs import InputKind, TensorInput
from nbtools.tasks.calibration import Example, split_text
from nbtools.tasks.text_generation import DUMMY_LENGTH, TextGenerationTask

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator


class Seq2SeqTask(TextGenerationTask):
    """An encoder, and a decoder that attends to its output."""

    has_encoder = True

    @property
    def input_kind(self) -> InputKind:
        return self._encoder_input.kind

    @property
    def _encoder_input(self) -> EncoderInputSpec:
        spec = self.start.text_spec.encoder_input
        assert spec is not None
        return spec

    def _list_tensor_inputs(self, bundle: Bundle) -> list[TensorInput]:
        spec, part = self._encoder_input, self.start.inside.part_with(Role.ENCODER_INPUT)
        names = self.start.inside.named(part, Role.ENCODER_INPUT)
        shape = next(dims_of(value) or [] for value in self.start.inside[part].graph.inputs if value.name in names)
        mask = [TensorInput.of("attention_mask", "int64", shape[:2], True)] * spec.is_masked
        return [TensorInput.of(spec.name, "int64" if spec.kind == "text" else "float32", shape), *mask]

    def create_generator(self, spec: TextSpec) -> Generator:
        preload("nbtools.generation.seq2seq")
        from nbtools.generation.seq2seq import Seq2SeqGenerator

        return Seq2SeqGenerator(spec, self.configs)

    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        preload("nbtools.evaluation.text")
        from nbtools.evaluation.text import GenerationEvaluator

        return GenerationEvaluator(job, graphs, self._choose_generator, split_text)

    def _list_vocab_sizes(self) -> list[int]:
        return [*super()._list_vocab_sizes(), *filter(None, [self._encoder_input.vocab_size])]

    def _batch_token_ids(self, rows: list[np.ndarray], is_ids_alone: bool) -> Any:
        return [{"input_ids": row[None]} for row in rows]

    def _prepare_example(self, bundle: Bundle, example: Any) -> list[Example]:
        if self.input_kind == "text" and not (isinstance(example, Mapping) and "decoder_input_ids" in example):
            return super()._prepare_example(bundle, example)
        return self._prepare_generation(bundle, example, {})

    def _prepare_window(self, bundle: Bundle, token_ids: np.ndarray) -> list[Example]:
        return self._prepare_generation(bundle, {"input_ids": token_ids, "attention_mask": np.ones_like(token_ids)}, {})

    def _prepare_built_in_examples(self, bundle: Bundle) -> list[Example]:
        if self.input_kind == "text":
            return super()._prepare_built_in_examples(bundle)
        return self._prepare_generation(bundle, self.build_default_inputs(bundle), {})

    def _encode_dummy(self, engine: Engine, token_ids: np.ndarray, mask: np.ndarray) -> EncoderState:
        if self.input_kind == "text":
            return encode(engine, token_ids, mask)
        features = draw_encoder_input(engine.bundle, len(token_ids), DUMMY_LENGTH)
        return encode(
            engine, features, np.ones(features.shape[:2], np.int64) if self._encoder_input.is_masked else None
        )
