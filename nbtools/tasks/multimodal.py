"""A decoder whose prompts may hold images or audio: an encoder, an embedding graph, and a decoder on embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import MediaSpec, TextSpec
from nbtools.data import inputs as checks
from nbtools.data.chats import MEDIA_KEYWORDS, has_media
from nbtools.data.dummy_media import draw_prompts
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.parity.case import ParityCase
from nbtools.parity.cases.targets import Targets
from nbtools.runtime.decoder import Decoder, EncoderState
from nbtools.runtime.engine import Engine
from nbtools.runtime.media import encode_media
from nbtools.runtime.text_pass import run_text_pass
from nbtools.tasks.accepted_inputs import AcceptedInputs, MediaKind, TensorInput, has_processor
from nbtools.tasks.calibration import Example, has_kind, split_text
from nbtools.tasks.causal_lm import CausalLMTask
from nbtools.tasks.task import Keywords

if TYPE_CHECKING:
    from nbtools.generation.multimodal import MultimodalGenerator


class MultimodalTask(CausalLMTask):
    """A causal language model that also reads images or audio."""

    @property
    def media_kind(self) -> MediaKind:
        return self._media.kind

    def describe_accepted_inputs(self, bundle: Bundle) -> AcceptedInputs:
        accepted = super().describe_accepted_inputs(bundle)
        reads_media = accepted.kind and has_processor(self.start.assets, self.media_kind)
        return replace(accepted, media_kind=self.media_kind if reads_media else None)

    def _list_tensor_inputs(self, bundle: Bundle) -> list[TensorInput]:
        media = self._media
        others = [TensorInput(name, "from the processor", True) for name in media.input_names[1:]]
        values = TensorInput.of(media.values, "float32", media.describe_shape(), True)
        return [*super()._list_tensor_inputs(bundle), values, *others]

    @property
    def _media(self) -> MediaSpec:
        media = self.start.text_spec.media
        assert media is not None
        return media

    @property
    def _generator(self) -> MultimodalGenerator:
        return cast("MultimodalGenerator", self.generator)

    def create_generator(self, spec: TextSpec) -> MultimodalGenerator:
        preload("nbtools.generation.multimodal")
        from nbtools.generation.multimodal import MultimodalGenerator

        return MultimodalGenerator(spec, self.configs)

    def _run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        media = self._media
        own = {name: inputs[name] for name in (*media.input_names, *media.token_type_inputs) if name in inputs}
        rest = {name: value for name, value in inputs.items() if name not in own}
        has_cache = bool(rest.keys() & {"cache", "past_key_values"})
        if has_cache and own:
            raise Error(f"run() takes {min(own)} only without a cache. Pass the whole prompt at once.")
        if media.position_axes and has_cache and "position_ids" not in rest:
            raise Error("An image in the cache shifts this model's later positions. Pass position_ids=.")
        if media.position_axes and media.values in own and "position_ids" in rest:
            raise Error(f"With {media.values}, this model's positions are computed for you. Leave position_ids= out.")
        if not own or "input_ids" not in rest:
            return run_text_pass(engine, rest)
        token_ids = checks.validate_prompt_ids("input_ids", rest["input_ids"], engine.bundle.text_spec)
        mask = checks.validate_attention_mask("attention_mask", rest.get("attention_mask"), token_ids.shape)
        arrays = {
            "input_ids": token_ids,
            "attention_mask": mask,
            **self._generator.validate_media_inputs(token_ids, own),
        }
        return run_text_pass(engine, rest, self._generator.encode_media(engine, arrays))

    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        def holds_media(example: Any) -> bool:
            return (
                self._media.values in example
                if isinstance(example, Mapping)
                else has_media(example, self.configs.processor)
            )

        if job.kind == "text" and not any(map(holds_media, job.examples)):
            return super().create_evaluator(job, graphs, reference)
        preload("nbtools.evaluation.text")
        from nbtools.evaluation.text import GenerationEvaluator

        return GenerationEvaluator(job, graphs, self._choose_generator, split_text)

    def _build_cases(self, bundle: Bundle, model: Any, targets: Targets, is_real_text: bool) -> Iterator[ParityCase]:
        from nbtools.parity.cases.media import build_media_cases

        # A lossy budget is for real pictures, and noise suffers far more from quantization.
        if not is_real_text:
            yield from build_media_cases(bundle, model, self._generator)
        yield from super()._build_cases(bundle, model, targets, is_real_text)

    def _build_timed_inputs(self, bundle: Bundle) -> Any:
        generator = self.generator
        from nbtools.parity.text.samples import build_media_prompts

        return build_media_prompts(generator)

    def _prepare_example(self, bundle: Bundle, example: Any) -> list[Example]:
        """An image or a recording alone gets a request to describe it as its prompt."""
        kind = self.media_kind
        if isinstance(example, Mapping) and self._media.values in example:
            return self._prepare_generation(bundle, example, {})
        if not has_kind(example, "text"):
            return self._prepare_generation(bundle, f"Describe this {kind}.", {MEDIA_KEYWORDS[kind]: example})
        if has_media(example, self.configs.processor if bundle.assets else None):
            return self._prepare_generation(bundle, example, {})
        return super()._prepare_example(bundle, example)

    def _prepare_built_in_examples(self, bundle: Bundle) -> list[Example]:
        with_media = self._prepare_generation(bundle, self._build_timed_inputs(bundle), {})
        return [*super()._prepare_built_in_examples(bundle), *with_media]

    def run_range_samples(self, engine: Engine, texts: Sequence[str] | None) -> None:
        super().run_range_samples(engine, texts)
        _run_dummy_prompt(engine, last_only=True)

    def run_test_batch(self, engine: Engine, all_logits: bool) -> dict[str, np.ndarray]:
        with_media = {f"the logits after the {self.media_kind}": _run_dummy_prompt(engine, not all_logits)}
        return super().run_test_batch(engine, all_logits) | with_media


def _run_dummy_prompt(engine: Engine, last_only: bool) -> np.ndarray:
    """Run the three graphs on a prompt with one image or recording, and return its last logits."""
    inputs = draw_prompts(engine.bundle.text_spec, [1])
    context = EncoderState()
    context.media = encode_media(engine, inputs, None)
    return Decoder(engine, context, last_only=last_only).step(inputs["input_ids"])[:, -1]
