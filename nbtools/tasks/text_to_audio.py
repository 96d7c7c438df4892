"""A model that generates speech or music from text. Each such model brings its own subclass."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import InputSpec
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.runtime.calibration import Run
from nbtools.runtime.engine import Engine, EngineCache
from nbtools.tasks.accepted_inputs import AcceptedInputs
from nbtools.tasks.calibration import Example
from nbtools.tasks.forward import ForwardTask
from nbtools.tasks.task import Keywords, Task, Work

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from nbtools.conversion.verification.checks import Verification
    from nbtools.conversion.verification.verifier import TracedExport
    from nbtools.generation.result import Generation
    from nbtools.parity.forward.case import ForwardCase


class TextToAudioTask(ForwardTask):
    """A subclass implements `_run_graphs`, `_generate_audio` and `verify_generation`."""

    can_generate = True
    has_encoder = True
    is_single_pass = False

    def describe_accepted_inputs(self, bundle: Bundle) -> AcceptedInputs:
        """`generate` makes the decoder's inputs itself, so it needs only a text."""
        return Task.describe_accepted_inputs(self, bundle)

    @property
    def _caller_inputs(self) -> dict[str, InputSpec]:
        return {name: self.start.forward_spec.inputs[name] for name in ("input_ids", "attention_mask")}

    def _run_graphs(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        self._refuse_unknown_family()

    def generate(self, engines: EngineCache, bundle: Bundle, inputs: Any, keywords: Keywords) -> Generation:
        return self._generate_audio(engines.get(bundle).with_original_names(), inputs, keywords)

    def _generate_audio(self, engine: Engine, inputs: Any, keywords: Keywords) -> Generation:
        self._refuse_unknown_family()

    def _refuse_unknown_family(self) -> NoReturn:
        raise Error(f"nbtools cannot run audio models of the family {self.start.origin.family!r}. Upgrade nbtools.")

    def generate_many(self, engine: Engine, prompts: Any, max_new_tokens: Any, keywords: Keywords) -> NoReturn:
        raise Error("generate_many does not support audio models. Pass the list of texts to generate().")

    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        raise Error(
            "evaluate() has no metric for generated speech or music. "
            "Use parity(texts), which compares the two sides step by step and lets you listen to both."
        )

    def verify(self, export: TracedExport) -> tuple[Verification, Bundle]:
        from nbtools.conversion.verification.forward import verify_forward

        verification, bundle = verify_forward(export, self.run, is_single_pass=False)
        return verification.joined_with(self.verify_generation(export.oracle.model, bundle)), bundle

    def verify_generation(self, model: PreTrainedModel, bundle: Bundle) -> Verification:
        """Compare a short generation with the model's own `generate`."""
        raise NotImplementedError

    def _convert_case(self, test_case: ForwardCase) -> Example:
        def complete(engine: Engine) -> Run:
            # The first call generates, and each later one is teacher-forced on that.
            test_case.actual(engine)
            return test_case.actual

        return Example(test_case.feeds[0], complete=complete)

    def _time_case(self, test_case: Any, engine: Engine | None) -> Work:
        shape = list(test_case.feeds[0]["input_ids"].shape)
        return Work.without_tokens(f"One generation from input_ids {shape}", partial(test_case.generate, engine))
