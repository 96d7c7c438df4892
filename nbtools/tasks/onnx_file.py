"""A plain ONNX file, such as one from another tool. Only the names, types and shapes of its inputs are known."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from nbtools.base.arguments import validate_max_kl
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.data.batches import add_batch_axis, list_input_shapes, validate_shapes
from nbtools.data.dummy_inputs import collect_arrays, make_dummy_feeds
from nbtools.data.metrics import softmax
from nbtools.data.text import is_text
from nbtools.evaluation.evaluator import Evaluator
from nbtools.evaluation.files import FileEvaluator
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.graph.analysis.embedding_tables import find_table_sizes
from nbtools.graph.analysis.precision import differs_in_precision, has_reduced_precision
from nbtools.graph.io.protos import get_map_dtypes
from nbtools.graph.provenance import EXTRACTED
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.parity import files
from nbtools.parity.checker import ParityChecker, Samples
from nbtools.parity.edited_files import FileCases, cut_like, list_original_names
from nbtools.parity.references import open_reference_graphs
from nbtools.parity.result import Parity
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, FilePass
from nbtools.runtime.engine import Engine, EngineCache
from nbtools.runtime.feeds import build_feeds, run_graph
from nbtools.tasks import cut_model
from nbtools.tasks.accepted_inputs import TensorInput
from nbtools.tasks.calibration import Example
from nbtools.tasks.inspection import InspectedCall, build_reference_call, describe_inputs
from nbtools.tasks.prediction import Answer, Prediction, rank_scores
from nbtools.tasks.task import Keywords, ParityContext, Task, Work, Workload, describe_passes


class OnnxFileTask(Task):
    """A graph with no PyTorch model. It is compared with an earlier state of itself, or with another file."""

    def _run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        return run_graph(engine, inputs)

    def _list_tensor_inputs(self, bundle: Bundle) -> list[TensorInput]:
        """Each is optional, since a dummy value stands in for it."""
        return [_describe_tensor(value) for model in bundle.values() for value in required_inputs(model.graph)]

    def predict(self, engine: Engine, inputs: Any, keywords: Keywords) -> Prediction:
        """Only an output that is called `logits`, with a row for each input, is read as an answer."""
        given = collect_arrays(inputs, keywords)
        feeds = _complete_feeds(engine.bundle, given)
        dummies = {name: each for name, each in feeds.items() if name not in given}
        outputs, answers = _run_with_dummies(engine, feeds, dummies), []
        if isinstance(logits := outputs.get("logits"), np.ndarray) and logits.ndim == 2 and logits.shape[1] > 1:
            for row, probabilities in enumerate(softmax(logits)):
                scores = [(f"class {index}", score) for index, score in rank_scores(probabilities)]
                answers.append(Answer(f"row {row}", scores=scores))
        return Prediction(outputs, answers, note=describe_inputs(None, dummies, "Dummy inputs") * bool(dummies))

    def generate(self, engines: EngineCache, bundle: Bundle, inputs: Any, keywords: Keywords) -> NoReturn:
        _refuse_to_generate(bundle)

    def generate_many(self, engine: Engine, prompts: Any, max_new_tokens: Any, keywords: Keywords) -> NoReturn:
        _refuse_to_generate(engine.bundle)

    def parity(
        self, context: ParityContext, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: Keywords
    ) -> Parity:
        if cut_model.has_pytorch_reference(context.log, bundle, reference):
            whole = cut_model.find_stand_in(context.log, bundle, None, None)
            assert whole is not None
            return self._compare_through(context, bundle, whole, before, inputs, reference, keywords)
        settings = dict(keywords)
        budget = None if (max_kl := settings.pop("max_kl", None)) is None else validate_max_kl(max_kl)
        others = before if reference is None else open_reference_graphs(reference)
        if others is None:
            return self._compare_with_pytorch(
                context, bundle, context.load_reference(reference), inputs, settings, budget
            )
        given = collect_arrays(inputs, settings)
        if reference is None and before is bundle:
            raise Error(
                "This file has no PyTorch model behind it, and no step has changed it, so there is nothing to compare. "
                "Use step.parity() on a preview, or pass another ONNX model as reference=."
            )
        others = others if reference is None else _as_plain_graph(others)
        since = before if reference is None else None
        if (whole := cut_model.find_stand_in(context.log, bundle, others, since)) is not None:
            return self._compare_through(context, bundle, whole, before, inputs, reference, keywords)
        earlier = "the file as opened" if before is context.log.start else "the graph before this step"
        name = earlier if reference is None else "the reference"
        return self._compare(context, bundle, others, since, name, given, budget)

    def load_reference(self, source: Any, revision: str | None = None) -> Any:
        """A file of hidden states is compared with the base model, whatever head or pooling the checkpoint has."""
        preload("nbtools.conversion.loading.model")
        from nbtools.conversion.loading.model import load_reference

        outputs = {value.name for model in self.start.values() for value in model.graph.outputs}
        families = self._load_families().values()
        if not isinstance(source, str | os.PathLike) or "last_hidden_state" not in outputs or "logits" in outputs:
            return load_reference(source, families, None, revision)
        return load_reference(
            source, [each for each in families if each.marker == "config.json"], "feature-extraction", revision
        )

    def _compare_with_pytorch(
        self, context: ParityContext, bundle: Bundle, model: Any, inputs: Any, keywords: Keywords, budget: float | None
    ) -> Parity:
        """Texts go through the tokenizer of the model's checkpoint."""
        from nbtools.parity.reference_call import tokenize_for_reference

        (graph,), options = bundle.values(), context.engines.runtime_options
        if is_text(inputs):
            taken = list_original_names(graph, graph.graph.inputs)
            inputs = {name: each for name, each in tokenize_for_reference(model, inputs).items() if name in taken}
        given, is_reduced = collect_arrays(inputs, keywords), has_reduced_precision(graph)
        allowance = files.Allowance(bundle.lossy or is_reduced or budget is not None, budget, uses_kl=True)
        cases, engine = FileCases(bundle, bundle, (), given, options), Engine(bundle, options)
        sample = _spread_token_ids(cases.sample) if is_reduced else cases.sample
        parity, pairs = files.compare(replace(sample, model=model), engine, None, allowance, "PyTorch")
        samples = Samples(
            parity,
            pairs,
            None if given else lambda targets, _: (replace(case, model=model) for case in cases.build(targets)),
            allowance.is_lossy,
            max_kl=None if parity.kl is None else parity.budget,
            vocab_sizes=cases.vocab_sizes,
            is_lossy_as_opened=is_reduced,
        )
        return ParityChecker(context.log, engine, context.log.list_steps(bundle), samples).conclude()

    def _compare_through(
        self,
        context: ParityContext,
        bundle: Bundle,
        whole: Bundle,
        before: Bundle,
        inputs: Any,
        reference: Any,
        keywords: Keywords,
    ) -> Parity:
        """Compare `whole`, the state before a cut, with the reference, and then the cut graph with `whole`."""

        def check_whole(inputs: Any, keywords: Keywords) -> Parity:
            return context.task_of(whole).parity(context, whole, before, inputs, reference, keywords)

        compare_cut = partial(self._compare, context, bundle, whole, whole, "the model before the cut")
        return cut_model.compare_through(context, bundle, whole, check_whole, compare_cut, inputs, keywords)

    def _compare(
        self,
        context: ParityContext,
        bundle: Bundle,
        other: Bundle,
        since: Bundle | None,
        name: str,
        given: Keywords,
        budget: float | None = None,
    ) -> Parity:
        """Compare with the graph `other`, called `name` in the verdict. `since` is that state, if it is one."""
        steps, options = context.log.list_steps(bundle, since), context.engines.runtime_options
        is_lossy = bundle.lossy if since is None else any(step.surgery.promise == "lossy" for step in steps)
        opened = next((step.before for step in steps if len(step.before) == 1), bundle)
        is_reduced = since is None and differs_in_precision(*opened.values(), *other.values())
        allowance = files.Allowance(
            is_lossy or is_reduced or budget is not None, budget, is_reduced or budget is not None
        )
        cases = FileCases(bundle, other, cut_model.list_uncut_states(context.log, bundle), given, options)
        engine, baseline = Engine(bundle, options), Engine(cases.baseline, options)
        sample = _spread_token_ids(cases.sample) if is_reduced else cases.sample
        parity, pairs = files.compare(sample, engine, baseline, allowance, name)
        has_hand_edit = any(step.surgery.definition.is_hand_edit for step in steps)
        samples = Samples(
            parity,
            pairs,
            None if given else lambda targets, _: cases.build(targets, has_hand_edit),
            allowance.is_lossy,
            other=name,
            baseline=baseline,
            max_kl=None if parity.kl is None else parity.budget,
            vocab_sizes=cases.vocab_sizes,
            adapt=partial(cut_like, bundle),
            is_lossy_as_opened=is_reduced,
        )
        return ParityChecker(context.log, engine, steps, samples).conclude()

    def _build_evaluation_sets(self, engine: Engine, inputs: Any, is_held_out: bool) -> Sequence[EvaluationSet]:
        given = [inputs or {}] if isinstance(inputs, Mapping | None) else inputs
        if not isinstance(given, list | tuple) or not given or not all(isinstance(each, Mapping) for each in given):
            raise Error(
                "This file came with no tokenizer. Pass a dict of arrays by its input names, or a list of such."
            )
        runs = [FilePass(_complete_feeds(engine.bundle, collect_arrays(each, {}), int(is_held_out))) for each in given]
        return [EvaluationSet(runs, [1] * len(runs), "run")]

    def create_evaluator(self, job: Job, graphs: EvaluatedModel, reference: EvaluatedModel | None) -> Evaluator:
        assert reference is not None
        return FileEvaluator(job, graphs, reference)

    def build_work(self, workload: Workload, engine: Engine) -> Work:
        (part,) = engine.bundle
        feeds = _complete_feeds(engine.bundle, collect_arrays(workload.inputs, workload.keywords))
        return Work.without_tokens(describe_passes([feeds]), partial(_run_part, engine, part, feeds))

    def plan_inspection(self, bundle: Bundle, inputs: Any, keywords: Keywords) -> InspectedCall:
        (model,) = bundle.values()
        given = copy.deepcopy(collect_arrays(inputs, keywords))
        feeds = _complete_feeds(bundle, given)
        dummies = {name: each for name, each in feeds.items() if name not in given}
        described = (
            describe_inputs(None, each, origin) for each, origin in ((given, ""), (dummies, "dummy inputs")) if each
        )

        def run(engine: Engine) -> object:
            if engine.bundle is bundle:
                return _run_with_dummies(engine, feeds, dummies)
            return files.FileCase.of(model, next(iter(engine.bundle.values())), feeds).actual(engine)

        return InspectedCall(
            "; ".join(described) or "no inputs", run, lambda model, _: build_reference_call(model, feeds)
        )

    def adapt_reference(self, bundle: Bundle, other: Bundle) -> Bundle:
        return cut_like(bundle, _as_plain_graph(other))

    def _prepare_example(self, bundle: Bundle, example: Any) -> list[Example]:
        """Only an input that may be empty, as a KV cache, is filled in. Dummy values would spoil the statistics."""
        ((part, model),) = bundle.items()
        shapes = list_input_shapes([model])
        given = add_batch_axis(collect_arrays(example, {}), shapes)
        with suppress(Error):
            given |= {name: each for name, each in make_dummy_feeds(model.graph, given).items() if not each.size}
        feeds = build_feeds(model.graph, given)
        validate_shapes(feeds, shapes)
        for name, array in feeds.items():
            if isinstance(array, np.ndarray):
                _require_finite(name, array)
        return [Example(feeds, partial(_run_part, part=part, feeds=feeds))]

    def _prepare_built_in_examples(self, bundle: Bundle) -> list[Example]:
        """Seeds 0 and 1 are left to parity and to the check of a repair."""
        drawn = [(part, make_dummy_feeds(model.graph, {}, seed)) for part, model in bundle.items() for seed in (2, 3)]
        return [Example(feeds, partial(_run_part, part=part, feeds=feeds)) for part, feeds in drawn]

    def _run_dummy_inputs(self, engine: Engine) -> None:
        for part, model in engine.bundle.items():
            _run_part(engine, part, make_dummy_feeds(model.graph, {}))


def _describe_tensor(value: ir.Value) -> TensorInput:
    if isinstance(value.type, ir.TensorType):
        dtype = "string" if value.dtype == ir.DataType.STRING else value.type.dtype.numpy().name
        return TensorInput.of(name_of(value), dtype, dims_of(value), is_optional=True)
    kind = (
        "a dict" if get_map_dtypes(value.type) else "a list" if isinstance(value.type, ir.SequenceType) else "an array"
    )
    return TensorInput(name_of(value), kind, is_optional=True)


def _require_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and (np.isnan(array).any() or ("mask" not in name and np.isinf(array).any())):
        raise Error(f"{name} holds NaN or infinity. Leave that example out.")


def _spread_token_ids(sample: files.FileCase) -> files.FileCase:
    """Draw dummy token ids from the whole vocabulary. Its first ones are mostly unused, and quantize far worse."""
    size = find_table_sizes(sample.interface.graph).get("input_ids")
    if not size or "input_ids" in sample.given:
        return sample
    drawn = sample.feeds["input_ids"]
    token_ids = np.random.default_rng(0).integers(0, size, drawn.shape).astype(drawn.dtype)
    return replace(sample, feeds={**sample.feeds, "input_ids": token_ids})


def _as_plain_graph(reference: Bundle) -> Bundle:
    if len(reference) != 1:
        raise Error(f"The reference has {len(reference)} graphs. Pass one of them: {', '.join(reference)}.")
    return Bundle(dict(reference))


def _run_with_dummies(engine: Engine, feeds: Keywords, dummies: Keywords) -> dict[str, Any]:
    try:
        return run_graph(engine, feeds)
    except Error as error:
        if not dummies:
            raise
        raise Error(f"{error} The values of {', '.join(dummies)} are dummies; pass real ones.") from error


def _run_part(engine: Engine, part: str, feeds: Keywords) -> None:
    engine.runner(part).run(feeds)


def _complete_feeds(bundle: Bundle, given: Keywords, seed: int = 0) -> dict[str, Any]:
    """`given`, with dummy inputs for the rest."""
    (model,) = bundle.values()
    return build_feeds(model.graph, {**make_dummy_feeds(model.graph, given, seed), **given})


def _refuse_to_generate(bundle: Bundle) -> NoReturn:
    if module := next(iter(bundle.values())).metadata_props.get(EXTRACTED):
        raise Error(f"This is {module} alone, as extract cut it out, and generates nothing. Use run().")
    raise Error(
        "generate() needs a model that nbtools exported, since a plain file does not say what its inputs are "
        "for. Load the saved folder in place of its .onnx file, or use run()."
    )
