"""The interface that each kind of model implements."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ModelSpec
from nbtools.data.batches import list_input_shapes
from nbtools.data.datasets import Dataset, load_any_dataset
from nbtools.data.text import is_batch
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.graph.values import dims_of, required_inputs
from nbtools.parity.history import StepLog, StepRecord
from nbtools.parity.result import Parity
from nbtools.parity.sensitivity.blame import Blame, blame
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, HeldOutCheck
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.engine import Engine, EngineCache, restore_names
from nbtools.runtime.runner import RuntimeOptions
from nbtools.tasks.accepted_inputs import LABELS, AcceptedInputs, InputKind, MediaKind, TensorInput, has_processor
from nbtools.tasks.calibration import Example, build_calibration_set, prepare_examples
from nbtools.tasks.inspection import InspectedCall
from nbtools.tasks.prediction import Prediction

if TYPE_CHECKING:
    from nbtools.conversion.family import Family
    from nbtools.conversion.verification.checks import Verification
    from nbtools.conversion.verification.verifier import TracedExport
    from nbtools.generation.configs import Configs
    from nbtools.generation.result import Generation, Generations
    from nbtools.generation.streaming import TextBuffer

Keywords = Mapping[str, Any]


@dataclass(frozen=True)
class ParityContext:
    """What a session lends to a comparison."""

    engines: EngineCache
    log: StepLog
    load_reference: Callable[[Any], Any]
    """From the user's `reference=`, which may be `None`, to the PyTorch model."""
    task_of: Callable[[Bundle], Task]


@dataclass(frozen=True)
class Workload:
    """What a benchmark or a profile is asked to time. Every state of the model gets the same."""

    engines: EngineCache
    last: Bundle
    """The state that built-in samples have to fit, since a late step may have fixed the shapes."""
    inputs: Any
    keywords: Keywords

    @classmethod
    def of(cls, engines: EngineCache, last: Bundle, inputs: Any, keywords: Keywords) -> Workload:
        return cls(engines, last.extracted.whole if last.extracted else last, inputs, dict(keywords))


@dataclass(frozen=True)
class Work:
    """The calls that are timed. Each returns how many tokens its result holds, over all rows."""

    description: str
    whole: Callable[[], int]
    prompt: Callable[[], int] | None = None
    """For a text generation: the same, up to the first new token."""

    @classmethod
    def without_tokens(cls, description: str, run: Callable[[], object]) -> Work:
        def run_and_count() -> int:
            run()
            return 0

        return cls(description, run_and_count)


class Task(ABC):
    """One kind of model. A session makes one from its first state, and passes it each later state to work on."""

    has_pytorch_model: ClassVar[bool] = False
    can_generate: ClassVar[bool] = False
    generates_text: ClassVar[bool] = False
    has_encoder: ClassVar[bool] = False
    is_single_pass: ClassVar[bool] = False
    """Whether it is an export that runs once for each input."""

    def __init__(self, start: Bundle, load_families: Callable[[], Mapping[str, Family]]) -> None:
        """`load_families` imports torch, so it is called only when a PyTorch model is needed."""
        self.start = start
        self._load_families = load_families

    @property
    def input_kind(self) -> InputKind | None:
        """What a user gives the model; `None` if it takes only arrays."""
        return None

    @property
    def media_kind(self) -> MediaKind | None:
        """What a prompt may hold beside its text."""
        return None

    @property
    def speaker_embedding_size(self) -> int:
        """The length of the voice's embedding, for a model that needs one."""
        return 0

    def describe_accepted_inputs(self, bundle: Bundle) -> AcceptedInputs:
        """Say what a front end should ask for. This is quick, and imports neither torch nor transformers."""
        if (kind := self.input_kind) and has_processor(self.start.assets, kind):
            return AcceptedInputs(kind, LABELS[kind])
        return AcceptedInputs(tensors=self._list_tensor_inputs(bundle))

    @abstractmethod
    def _list_tensor_inputs(self, bundle: Bundle) -> list[TensorInput]:
        """List the keywords under which `generate`, or else `run`, takes arrays."""

    @cached_property
    def configs(self) -> Configs:
        """The saved configs and processor, as transformers' objects."""
        preload("nbtools.generation.configs")
        from nbtools.generation.configs import Configs

        return Configs(self.start.assets, self._processor_class)

    @property
    def _processor_class(self) -> str | None:
        return None

    def run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        """Run one forward pass. An input that is `None` counts as left out."""
        return self._run(engine, {name: value for name, value in inputs.items() if value is not None})

    @abstractmethod
    def _run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]: ...

    def predict(self, engine: Engine, inputs: Any, keywords: Keywords) -> Prediction:
        """Prepare `inputs` as parity does, run one pass, and read its outputs as answers."""
        raise Error("This model generates its answer step by step. Use generate(), or run() for one pass on tensors.")

    def choose_answer_length(self, bundle: Bundle, chat: Sequence[Keywords]) -> int:
        """For a chat model: a token limit that lets the next answer end, as far as the model has room for it."""
        raise NotImplementedError

    def create_streamer(self, bundle: Bundle) -> TextBuffer | None:
        """For a chat model: a streamer for `generate`, or `None` if its search gives the tokens only at the end."""
        return None

    @abstractmethod
    def generate(self, engines: EngineCache, bundle: Bundle, inputs: Any, keywords: Keywords) -> Generation:
        """Generate as transformers' `generate` does, or raise an `Error` that says what to call instead."""

    @abstractmethod
    def generate_many(self, engine: Engine, prompts: Any, max_new_tokens: Any, keywords: Keywords) -> Generations:
        """Generate by continuous batching, or raise an `Error` that says what to call instead."""

    def verify(self, export: TracedExport) -> tuple[Verification, Bundle]:
        """Compare a fresh export with PyTorch. Return the checks, and the bundle with what they found out."""
        raise NotImplementedError

    def load_reference(self, source: Any, revision: str | None = None) -> Any:
        """Load the PyTorch model to compare with, from a hub id, a folder or a live model."""
        raise NotImplementedError

    def build_default_inputs(self, bundle: Bundle) -> Any:
        """The built-in prompts, recordings or images for a model that generates text."""
        raise NotImplementedError

    @abstractmethod
    def parity(
        self, context: ParityContext, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: Keywords
    ) -> Parity:
        """Compare `bundle` with the reference. A model with no PyTorch model is compared with the state `before`."""

    def load_data(self, data: Any, label_column: str | None = None) -> tuple[Dataset, str | None]:
        """Check the user's data, and return it with which of the kinds that this model takes it is."""
        return load_any_dataset(data, self._example_kinds, label_column)

    @abstractmethod
    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        """Choose the task's own metric, and check the labels. `reference` is `None` for a PyTorch model."""

    @abstractmethod
    def build_work(self, workload: Workload, engine: Engine) -> Work:
        """What to time on the graphs in `engine`, which may be a single file."""

    @abstractmethod
    def plan_inspection(self, bundle: Bundle, inputs: Any, keywords: Keywords) -> InspectedCall:
        """Check and prepare the arguments of `s.inspect`. Nothing runs yet."""

    def adapt_reference(self, bundle: Bundle, other: Bundle) -> Bundle:
        """Return the graphs of `other` in the form that takes an inspected call of `bundle`, or refuse them."""
        if other.spec.task_name != bundle.spec.task_name or other.origin.task != bundle.origin.task:
            raise Error(
                "The reference is another kind of model, or a plain file. Pass a session or a saved folder of this "
                "one, or load both as .onnx files."
            )
        return other.inside

    def build_pytorch_work(self, workload: Workload, model: Any) -> Work:
        """The same work for the PyTorch model."""
        raise NotImplementedError

    def blame(self, step: StepRecord, runtime_options: RuntimeOptions, inputs: Any) -> Blame:
        """Rank the modules by their sensitivity to `step`."""
        before, after = restore_names(step.before.inside), restore_names(step.after.inside)
        if _describe_interface(before) != _describe_interface(after):
            raise Error(
                f"blame() switches between the graphs before and after a step, and {step.surgery.name} changed their "
                "inputs or outputs. Use step.parity().locate()."
            )
        for_ranking, set_aside = self._split_off_held_out(self._prepare_blame_inputs(self._read_blame_inputs(inputs)))

        def build_held_out(given: Any) -> HeldOutCheck:
            held_out = set_aside if given is None else self._prepare_blame_inputs(self._read_blame_inputs(given))
            engine = Engine(before, runtime_options)
            return HeldOutCheck(engine, self._build_evaluation_sets(engine, held_out, is_held_out=True))

        with progress.task("Blaming"):
            ranking_set = self._build_evaluation_sets(Engine(before, runtime_options), for_ranking, False)[0]
            return blame(step.surgery, before, after, runtime_options, ranking_set, build_held_out)

    def build_evaluation_set(
        self, engine: Engine, inputs: Sequence[Keywords] | None, is_held_out: bool = True
    ) -> EvaluationSet:
        """Build a set with a pass for each of `inputs`, which are a `CalibrationSet`'s, or from built-in samples."""
        given: Sequence[Keywords | None] = inputs or [None]
        sets = [self._build_evaluation_sets(engine, each, is_held_out)[0] for each in given]
        passes = [one for each in sets for one in each.passes]
        return EvaluationSet(passes, [count for each in sets for count in each.counts], sets[0].unit)

    @abstractmethod
    def _build_evaluation_sets(self, engine: Engine, inputs: Any, is_held_out: bool) -> Sequence[EvaluationSet]:
        """The first ranks the modules. A repair has to meet its budget on all of them."""

    def _read_blame_inputs(self, inputs: Any) -> Any:
        """Read a path or a generator as `calibration=` does. For a model that reads text, a string is a text."""
        is_path = isinstance(inputs, os.PathLike) or (isinstance(inputs, str) and self.input_kind != "text")
        return list(self.load_data(inputs)[0].examples) if is_path or isinstance(inputs, Iterator) else inputs

    def _prepare_blame_inputs(self, inputs: Any) -> Any:
        if isinstance(inputs, list | tuple) and any(each is None for each in inputs):
            raise Error("The list of inputs holds None. Leave that entry out.")
        return inputs

    def _split_off_held_out(self, inputs: Any) -> tuple[Any, Any]:
        """Built-in text can check a repair. Built-in tones and drawings cannot, so some of a user's are set aside."""
        if not is_batch(inputs) or len(inputs) == 1 or self.input_kind == "text":
            return inputs, None
        count = max(1, len(inputs) // 4)
        return list(inputs[:-count]), list(inputs[-count:])

    def prepare_calibration(self, bundle: Bundle, examples: Any) -> CalibrationSet:
        """Check and preprocess calibration data for `bundle`, or take the built-in samples if `examples` is `None`.

        Data that is empty, too little or of the wrong kind is refused before any graph runs. The set also fits a later
        state of the model with the same inputs.
        """
        bundle = restore_names(bundle.inside)
        with progress.task("Preparing the calibration data"):
            if examples is None:
                prepared = self._prepare_built_in_examples(bundle)
            else:
                prepare = partial(self._prepare_example, bundle)
                prepared = prepare_examples(examples, self._example_kinds, list_input_shapes(bundle.values()), prepare)
            return build_calibration_set(bundle, prepared, is_built_in=examples is None)

    def generate_calibration(self, bundle: Bundle) -> CalibrationSet | None:
        """Let the model write its own calibration data, the same on every call. `None` if it cannot."""
        return None

    @property
    def _example_kinds(self) -> list[InputKind | None]:
        """What an example may be: the model's input kind, and at most one other."""
        return [self.input_kind, *filter(None, [self.media_kind])]

    @abstractmethod
    def _prepare_example(self, bundle: Bundle, example: Any) -> list[Example]:
        """Validate and preprocess one example. A long one or a padded batch gives several."""

    @abstractmethod
    def _prepare_built_in_examples(self, bundle: Bundle) -> list[Example]: ...

    def run_range_samples(self, engine: Engine, texts: Sequence[str] | None) -> None:
        """Run `texts`, or else a few built-in or dummy inputs, for `to_float16` to look for overflow.

        What a saved recipe leaves in float32 depends on these exact inputs.
        """
        if texts is not None:
            raise Error("This model takes no text as samples. Pass a dict of what run() takes, in lists.")
        self._run_dummy_inputs(engine)

    def run_test_batch(self, engine: Engine, all_logits: bool) -> dict[str, np.ndarray]:
        """Run a small padded batch, the same on every call, so that two forms of one model can be compared.

        Without `all_logits`, a decoder computes only those of each step's last position.
        """
        raise NotImplementedError

    def _run_dummy_inputs(self, engine: Engine) -> None:
        raise NotImplementedError

    def find_length_axes(self, bundle: Bundle) -> set[str]:
        """The axes that `fix_shapes(max_length=)` fixes. With no spec, that is each input's second."""
        shapes = (dims_of(value) or [] for model in bundle.values() for value in required_inputs(model.graph))
        places = {dim: index for shape in shapes for index, dim in enumerate(shape) if isinstance(dim, str)}
        return {axis for axis, index in places.items() if index == 1}

    def validate_fixed_sizes(self, bundle: Bundle, sizes: Mapping[str, int]) -> None:
        """Refuse sizes that the model cannot take. With no spec, any size may do."""
        return

    def record_fixed_sizes(self, before: Bundle, sizes: Mapping[str, int]) -> tuple[ModelSpec, list[str]]:
        """Return the spec of `before` once its axes have these sizes, and notes for the step."""
        return before.spec, []


def describe_passes(feeds: Sequence[Keywords]) -> str:
    """Such as "One pass on input_ids [2, 9], attention_mask [2, 9]"."""
    shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in list(feeds[0].items())[:3])
    return f"{'One pass' if len(feeds) == 1 else f'{len(feeds)} passes'}{f' on {shapes}' if shapes else ''}"


def _describe_interface(bundle: Bundle) -> object:
    names = {part: [v.name for v in (*model.graph.inputs, *model.graph.outputs)] for part, model in bundle.items()}
    return names, {part: ports for part, ports in bundle.ports.items() if ports}
