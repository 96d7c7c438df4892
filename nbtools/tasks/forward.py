"""A model of one forward pass: a classifier, an embedding model, a detector and the like."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import FixedShapes, InputSpec, ModelSpec
from nbtools.data.batches import add_batch_axis
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.samples import RANKING_TEXTS
from nbtools.data.text import parse_token_id_rows, tokenize
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.graph.renames import original_names
from nbtools.graph.values import dims_of, name_of
from nbtools.parity.checker import Samples
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, TaskPass
from nbtools.runtime.engine import Engine, EngineCache, restore_names
from nbtools.runtime.forward_pass import batch_axes, check_fixed_sizes, masked_axes, measure_axes
from nbtools.runtime.padding_check import check_padding, is_padding_exact, run_forward_pass
from nbtools.runtime.runner import RuntimeOptions
from nbtools.tasks.accepted_inputs import LABELS, AcceptedInputs, InputKind, SecondText, TensorInput, has_processor
from nbtools.tasks.calibration import WINDOW, Example, has_kind, split_padded_batch, split_text
from nbtools.tasks.exported import ExportedTask
from nbtools.tasks.inspection import InspectedCall, describe_inputs
from nbtools.tasks.prediction import Prediction
from nbtools.tasks.task import Keywords, ParityContext, Work, Workload, describe_passes

if TYPE_CHECKING:
    from nbtools.conversion.family import Family
    from nbtools.conversion.verification.checks import Verification
    from nbtools.conversion.verification.verifier import TracedExport
    from nbtools.generation.result import Generation
    from nbtools.parity.forward.case import ForwardCase

_MAIN_INPUTS: dict[str, InputKind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
# What the texts are called and what goes with them, for the heads that read pairs.
_TEXT_FORMS: dict[str, tuple[str, SecondText | None]] = {
    "question-answering": ("Questions", SecondText("text_pair", "Context", is_per_line=False)),
    "text-classification": ("Texts", SecondText("text_pair", "Second of each pair", is_required=False)),
}


class ForwardTask(ExportedTask):
    """A model that is run once for each input, and compared in its own task's metric."""

    is_single_pass = True

    @property
    def input_kind(self) -> InputKind | None:
        return next((kind for name, kind in _MAIN_INPUTS.items() if name in self.start.forward_spec.inputs), None)

    def describe_accepted_inputs(self, bundle: Bundle) -> AcceptedInputs:
        """A model is asked for tensors unless its processor can make all that it needs."""
        inputs, assets = self._caller_inputs, self.start.assets
        # A number for each row, such as the index of an expert, is filled in by the family's test case.
        needed = {
            name for name, each in inputs.items() if each.default is None and each.kind != "mask" and each.shape[1:]
        }
        if _list_tower_inputs(self.start):
            needed &= {"input_ids"}
        kinds = {_MAIN_INPUTS.get(name) for name in needed}
        is_video = "pixel_values" in needed and len(inputs["pixel_values"].shape) != 4
        if not is_video and all(kind and has_processor(assets, kind) for kind in kinds):
            if kinds == {"text"}:
                label, second_text = _TEXT_FORMS.get(str(self.start.origin.task), ("Texts", None))
                return AcceptedInputs("text", label, second_text=second_text)
            if kinds == {"text", "image"}:
                return AcceptedInputs("image", LABELS["image"], second_text=SecondText("text", "Texts to match"))
            if len(kinds) == 1 and (kind := kinds.pop()):
                return AcceptedInputs(kind, LABELS[kind])
        return AcceptedInputs(tensors=self._list_tensor_inputs(bundle))

    def _list_tensor_inputs(self, bundle: Bundle) -> list[TensorInput]:
        renames = _map_renames(bundle)
        return [
            TensorInput.of(renames.get(name, name), each.dtype, each.shape, each.default is not None)
            for name, each in self._caller_inputs.items()
        ]

    @property
    def _caller_inputs(self) -> dict[str, InputSpec]:
        """The inputs that do not come from an earlier graph."""
        made = {value.name for model in self.start.values() for value in model.graph.outputs}
        return {name: each for name, each in self.start.forward_spec.inputs.items() if name not in made}

    @property
    def _processor_class(self) -> str | None:
        return self.start.forward_spec.processor

    @property
    def _family(self) -> Family:
        return self._load_families()[str(self.start.origin.family)]

    def _list_reference_families(self) -> Collection[Family]:
        """Only its own, since another might claim the checkpoint and load it with another head."""
        return [self._family]

    def _run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        """Outputs come under their new names."""
        renames = _map_renames(engine.bundle)
        outputs = self._run_graphs(engine.with_original_names(), inputs)
        return {renames.get(name, name): array for name, array in outputs.items()}

    def _run_graphs(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        return run_forward_pass(engine, inputs)

    def predict(self, engine: Engine, inputs: Any, keywords: Keywords) -> Prediction:
        if not self.is_single_pass:
            return super().predict(engine, inputs, keywords)
        preload("nbtools.tasks.answers")
        from nbtools.tasks.answers import read_prediction

        bundle, renames = engine.bundle, _map_renames(engine.bundle)
        inputs = self._to_model_keywords(bundle, inputs) if isinstance(inputs, dict) else inputs
        test_case = self._build_case(bundle, inputs, self._to_model_keywords(bundle, keywords), _refuse_pytorch)
        prediction = read_prediction(test_case, test_case.actual(engine))
        return replace(prediction, outputs={renames.get(name, name): each for name, each in prediction.outputs.items()})

    def generate(self, engines: EngineCache, bundle: Bundle, inputs: Any, keywords: Keywords) -> Generation:
        self._refuse_to_generate()

    def generate_many(self, engine: Engine, prompts: Any, max_new_tokens: Any, keywords: Keywords) -> NoReturn:
        self._refuse_to_generate()

    def _refuse_to_generate(self) -> NoReturn:
        model = self.start.origin.model_class
        raise Error(f"{model} generates nothing. Use predict(), or run() on what s.processor makes of your inputs.")

    def verify(self, export: TracedExport) -> tuple[Verification, Bundle]:
        from nbtools.conversion.verification.forward import verify_forward

        return verify_forward(export, self.run)

    def _build_case(
        self, bundle: Bundle, inputs: Any, keywords: Keywords, get_model: Callable[[], Any], variant: int = 0
    ) -> ForwardCase:
        """The family's test case on `inputs`, or on the built-in samples of `variant`."""
        family: Any = self._family
        test_case: ForwardCase = family.test_case(bundle, self.configs, get_model, inputs, keywords, variant)
        return test_case

    def _compare_samples(
        self,
        context: ParityContext,
        bundle: Bundle,
        inputs: Any,
        reference: Any,
        keywords: Keywords,
        budget: float | None,
    ) -> Samples:
        preload("nbtools.parity.forward.verdict")
        from nbtools.parity.forward.verdict import compare

        engine, spec = context.engines.get(bundle).with_original_names(), bundle.forward_spec
        test_case = self._build_case(bundle, inputs, keywords, partial(context.load_reference, reference))
        build_variant = partial(self._build_case, bundle, None, keywords, lambda: test_case.model)
        has_variants = test_case.is_built_in and self.is_single_pass
        parity, pairs = compare(test_case, engine, budget, build_variant if has_variants else None)
        tables = [each for each in spec.inputs.values() if each.kind == "ids" and each.default is None]
        lengths = [spec.axes[axis].longest for each in tables for axis in each.shape[1:] if isinstance(axis, str)]
        return Samples(
            parity,
            pairs,
            (lambda targets, _: test_case.build_cases(engine.bundle, targets)) if test_case.is_built_in else None,
            is_lossy=bundle.lossy or budget is not None,
            vocab_sizes=[int(each.span[1]) + 1 for each in tables],
            positions=max(filter(None, lengths), default=None),
        )

    def _build_evaluation_sets(self, engine: Engine, inputs: Any, is_held_out: bool) -> Sequence[EvaluationSet]:
        test_case = self._build_case(engine.bundle, inputs, {}, _refuse_pytorch, variant=int(is_held_out))
        outputs = test_case.actual(engine)
        count = sum(len(next(iter(feeds.values()))) for feeds in test_case.feeds)
        return [EvaluationSet([TaskPass(test_case, test_case.exhibit(outputs, outputs).measure)], [count], "sample")]

    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        preload("nbtools.evaluation.forward")
        from nbtools.evaluation.forward import ForwardEvaluator

        build_case = partial(self._build_case, job.bundle, get_model=_refuse_pytorch)
        return ForwardEvaluator(job, graphs, self.configs, build_case, partial(self._split_text, job.bundle))

    def build_work(self, workload: Workload, engine: Engine) -> Work:
        test_case = self._build_case(workload.last, workload.inputs, workload.keywords, _refuse_pytorch)
        return self._time_case(test_case, engine.with_original_names())

    def build_pytorch_work(self, workload: Workload, model: Any) -> Work:
        return self._time_case(self._build_case(workload.last, workload.inputs, workload.keywords, lambda: model), None)

    def plan_inspection(self, bundle: Bundle, inputs: Any, keywords: Keywords) -> InspectedCall:
        given = {**inputs, **keywords} if isinstance(inputs, Mapping) else dict(keywords)
        originals = {new: old for model in bundle.values() for new, old in original_names(model).items()}
        given = {originals.get(name, name): each for name, each in given.items()}
        test_case = self._build_case(bundle, None if isinstance(inputs, Mapping) else inputs, given, _refuse_pytorch)
        test_case.feeds = copy.deepcopy(test_case.feeds)

        def build_case(model: Any, _: object) -> ForwardCase:
            with_model = copy.copy(test_case)
            with_model.model = model
            return with_model

        description = describe_inputs(inputs, test_case.feeds[0], "the built-in samples" * test_case.is_built_in)
        return InspectedCall(
            description, lambda engine: self._time_case(test_case, engine.with_original_names()).whole(), build_case
        )

    def _time_case(self, test_case: ForwardCase, engine: Engine | None) -> Work:
        """With no engine, PyTorch runs it."""
        run = test_case.expected if engine is None else partial(test_case.actual, engine)
        return Work.without_tokens(describe_passes(test_case.feeds), run)

    def run_test_batch(self, engine: Engine, all_logits: bool) -> dict[str, np.ndarray]:
        spec = engine.bundle.forward_spec
        arrays = draw_dummy_inputs(spec.inputs, spec.axes, spec.typical_sizes, padded=True)
        return self._run_graphs(engine.with_original_names(), arrays)

    @property
    def _example_kinds(self) -> list[InputKind | None]:
        has_both = {"input_ids", "pixel_values"} <= self.start.forward_spec.inputs.keys()
        return ["text", "image"] if has_both else [self.input_kind]

    def _prepare_example(self, bundle: Bundle, example: Any) -> list[Example]:
        spec, pieces = bundle.forward_spec, [example]
        if isinstance(example, Mapping) and example.keys() & spec.inputs.keys():
            example = add_batch_axis(example, {name: each.shape for name, each in spec.inputs.items()})
            # With fixed shapes, the user's own padding may be the only kind that the graphs accept.
            pieces = [example] if spec.fixed else split_padded_batch(example)
        elif self.input_kind == "text" and (rows := parse_token_id_rows(example)) is not None:
            pieces = [{"input_ids": row[None]} for row in rows]
        elif self.input_kind == "text" and isinstance(example, str) and has_kind(example, "text"):
            pieces = list(self._split_text(bundle, example))
        cases = [self._build_case(bundle, piece, {}, _refuse_pytorch) for piece in pieces]
        for feeds in (feeds for case in cases for feeds in case.feeds):
            check_fixed_sizes(spec, measure_axes(spec, feeds))
        return list(map(self._convert_case, cases))

    def _split_text(self, bundle: Bundle, text: str) -> Iterator[str]:
        spec, tokenizer, processor = bundle.forward_spec, self.configs.tokenizer, self.configs.processor
        if tokenizer is None:
            raise Error("This model came with no tokenizer. Pass dicts with input_ids.")
        from nbtools.data.sentence_processor import SentenceProcessor

        prompt = processor.resolve_prompt(None, None) if isinstance(processor, SentenceProcessor) else ""
        axis, fixed = spec.inputs["input_ids"].shape[-1], spec.fixed.sizes if spec.fixed else {}
        limits = (spec.axes[axis].longest, fixed.get(axis)) if isinstance(axis, str) else (axis,)
        longest = min(filter(None, (WINDOW, tokenizer.model_max_length, *limits)))
        return split_text(text, lambda piece: tokenize(prompt + piece, tokenizer)[0].size, longest)

    def _convert_case(self, test_case: ForwardCase) -> Example:
        return Example(test_case.feeds[0], test_case.actual)

    def _prepare_built_in_examples(self, bundle: Bundle) -> list[Example]:
        """Variants 0 and 1 are left to parity and to the check of a repair."""
        if self.is_single_pass and self._example_kinds == ["text"]:
            with suppress(Error):
                examples = [each for text in RANKING_TEXTS for each in self._prepare_example(bundle, text)]
                for each in examples:
                    check_padding(Engine(bundle, RuntimeOptions()), bundle.forward_spec, dict(each.arrays))
                return examples
        return [self._convert_case(self._build_case(bundle, None, {}, _refuse_pytorch, variant)) for variant in (2, 3)]

    def _run_dummy_inputs(self, engine: Engine) -> None:
        spec = engine.bundle.forward_spec
        arrays = draw_dummy_inputs(spec.inputs, spec.axes, spec.typical_sizes, padded=False)
        for names in _list_tower_inputs(restore_names(engine.bundle)) or [set(arrays)]:
            self.run(engine, {name: array for name, array in arrays.items() if name in names})

    def find_length_axes(self, bundle: Bundle) -> set[str]:
        return masked_axes(bundle.forward_spec)

    def validate_fixed_sizes(self, bundle: Bundle, sizes: Mapping[str, int]) -> None:
        for name, axis in bundle.forward_spec.axes.items():
            if name in sizes and not axis.least <= sizes[name] <= (axis.longest or sizes[name]):
                choices = f"from {axis.least} to {axis.longest}" if axis.longest else f"{axis.least} or more"
                raise Error(f"{name} cannot be fixed at {sizes[name]}. Choose {choices}.")

    def record_fixed_sizes(self, before: Bundle, sizes: Mapping[str, int]) -> tuple[ModelSpec, list[str]]:
        """Also find out along which of the axes `run` may pad. Only the graphs with dynamic shapes can show that."""
        before, spec = restore_names(before), before.forward_spec
        earlier = spec.fixed or FixedShapes({}, {})
        outputs = (value for model in before.values() for value in model.graph.outputs)
        shapes = {name_of(value): tuple(dims_of(value) or ()) for value in outputs}
        fixed = replace(earlier, sizes={**earlier.sizes, **sizes}, outputs={**shapes, **earlier.outputs})
        engine, paddable, notes = Engine(before, RuntimeOptions(packs_weights=False)), dict(fixed.paddable), []
        for axis in sorted((batch_axes(spec) | masked_axes(spec)) & sizes.keys()):
            try:
                paddable[axis] = is_padding_exact(engine, fixed, axis)
                reason = f"Padding the {axis} changes this model's result."
            except Error as error:
                paddable[axis], reason = False, f"Padding the {axis} could not be tried: {error}"
            if not paddable[axis]:
                notes.append(f"{reason} So run takes a {axis} of exactly {sizes[axis]}, and refuses any other.")
        return replace(spec, fixed=replace(fixed, paddable=paddable)), notes


def _map_renames(bundle: Bundle) -> dict[str, str]:
    """Map the exported name of each renamed input and output to its new one."""
    return {old: new for model in bundle.values() for new, old in original_names(model).items()}


def _refuse_pytorch() -> NoReturn:
    raise Error("This call runs only the graphs, and has no PyTorch model. Use parity() to compare with one.")


def _list_tower_inputs(bundle: Bundle) -> list[set[str]]:
    """Each graph's inputs, if all give the same output, as towers for text and images that share one space do."""
    outputs = [set(map(name_of, model.graph.outputs)) for model in bundle.values()]
    is_choice = len(outputs) > 1 and set.intersection(*outputs)
    return [set(map(name_of, model.graph.inputs)) for model in bundle.values()] if is_choice else []
