"""`parity`, for each kind of model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nbtools.base import progress
from nbtools.base.arguments import refuse_misspelt, validate_max_kl
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.data.dummy_inputs import collect_arrays
from nbtools.parity import extracted
from nbtools.parity import files as graphs
from nbtools.parity.case import ParityCase
from nbtools.parity.cases.files import build_file_cases, find_table_sizes
from nbtools.parity.cases.targets import Targets
from nbtools.parity.result import Parity
from nbtools.parity.verdict import DEFAULT_MAX_KL, judge_traces
from nbtools.runtime.engine import Engine
from nbtools.parity.checking import Checking, Samples
from nbtools.surgery.edits.extract import STATE

if TYPE_CHECKING:
    from nbtools.session.step import Step
    from nbtools.session.workspace import Workspace

Keywords = Mapping[str, Any]


def parity_of(
    workspace: Workspace, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]
) -> Parity:
    """`before` is the earlier state with which a plain file is compared, unless there is a `reference`."""
    if hasattr(inputs, "named_parameters"):
        raise Error("The first argument of parity() is what to compare on. Pass the model as reference=.")
    with progress.task("Parity"):
        if bundle.extracted:
            return _check_steps_on_module(
                workspace, bundle, _of_a_module(workspace, bundle, inputs, reference, keywords)
            )
        if bundle.text is None and bundle.forward is None:
            return _of_a_file(workspace, bundle, before, collect_arrays(inputs, keywords), reference)
        # Loaded anew, so that the verdict is on the graphs as they are, even if someone has edited them in place.
        workspace.unload()
        samples = _compare_samples(workspace, bundle, inputs, reference, keywords)
        engine = workspace.engine(bundle).with_original_names()
        parity = Checking(workspace, engine, _list_steps(workspace, bundle), samples).conclude()
        if bundle.search is None:
            return parity
        from nbtools.parity.text import in_graph

        return in_graph.attributed(parity, bundle, keywords)


def _list_steps(workspace: Workspace, bundle: Bundle, since: Bundle | None = None) -> list[Step]:
    """The steps that led to `bundle`, oldest first, from the state `since` or else from the start."""
    steps: list[Step] = []
    step = workspace.makers.get(id(bundle))
    while step is not None and step.after is not since:
        steps, step = [step, *steps], step.previous
    return steps


def _compare_samples(workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, given: Keywords) -> Samples:
    keywords = dict(given)
    refuse_misspelt(keywords, "inputs", "reference", "max_kl")
    budget = None if (max_kl := keywords.pop("max_kl", None)) is None else validate_max_kl(max_kl)
    compare = _of_a_generation if bundle.text else _of_one_pass
    return compare(workspace, bundle, inputs, reference, keywords, budget)


def _of_a_generation(
    workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, keywords: Keywords, budget: float | None
) -> Samples:
    generator, spec = workspace.generator_of(bundle), bundle.text
    from nbtools.generation.limits import check_size
    from nbtools.parity.cases.text import TextCases
    from nbtools.parity.text import comparison as text
    from nbtools.parity.text import in_graph

    assert spec is not None
    request = text.parity_request(generator, bundle, inputs, in_graph.without_chance(bundle, keywords))
    check_size(generator.comparable(request), bundle, workspace.runtime_options, is_compared=True)
    engine, model = workspace.engine(bundle), workspace.pytorch(reference)
    measured = text.measure(generator, engine, model, request)
    max_kl = DEFAULT_MAX_KL if budget is None and bundle.lossy else budget
    if max_kl is not None:
        measured = text.compare_searches(generator, workspace.generator, engine, model, request, measured)
    is_default = inputs is None and generator.input_names[0] not in keywords

    def build_cases(targets: Targets, is_real_text: bool) -> Iterable[ParityCase]:
        return TextCases(bundle.inside, model, generator.configs.tokenizer if is_real_text else None).build(targets)

    def rerun(state: Bundle) -> Parity:
        return _of_a_generation(workspace, state, inputs, model, keywords, budget).parity

    return Samples(
        judge_traces(measured, max_kl),
        measured.pairs,
        build_cases if is_default else None,
        is_lossy=max_kl is not None,
        max_kl=max_kl,
        vocab_sizes=[spec.vocab_size, *filter(None, [spec.source.vocab_size if spec.source else None])],
        positions=spec.declared_positions,
        rerun=None if measured.differing_settings else rerun,
    )


def _of_one_pass(
    workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, keywords: Keywords, budget: float | None
) -> Samples:
    preload("nbtools.parity.forward.verdict")
    from nbtools.parity.forward.verdict import compare

    engine = workspace.engine(bundle).with_original_names()
    test_case = workspace.forward_trial(bundle, inputs, keywords, reference)
    parity, pairs = compare(test_case, engine, budget)
    tables = [spec for spec in test_case.spec.inputs.values() if spec.kind == "ids" and spec.default is None]
    lengths = [test_case.spec.axes[axis].longest for spec in tables for axis in spec.shape[1:] if isinstance(axis, str)]
    return Samples(
        parity,
        pairs,
        (lambda targets, _: test_case.build_cases(engine.bundle, targets)) if test_case.is_built_in else None,
        is_lossy=bundle.lossy or budget is not None,
        vocab_sizes=[int(spec.span[1]) + 1 for spec in tables],
        positions=max(filter(None, lengths), default=None),
    )


def _of_a_file(workspace: Workspace, bundle: Bundle, before: Bundle, given: Keywords, reference: Any) -> Parity:
    from nbtools.session.opening import parts_of

    if reference is None and before is bundle:
        raise Error(
            "This file has no PyTorch model behind it, and no step has changed it, so there is nothing to compare. "
            "Use step.parity() on a preview, or pass another ONNX model as reference=."
        )
    if "max_kl" in given:
        raise Error("A plain file does not say which outputs are logits, so it is judged by cosine. Leave max_kl out.")
    others = before if reference is None else Bundle(dict(parts_of(reference)))
    if len(others) != 1:
        raise Error(f"The reference has {len(others)} graphs. Pass one of them: {', '.join(others)}.")
    steps = _list_steps(workspace, bundle, before if reference is None else None)
    is_lossy = bundle.lossy if reference is not None else any(step.surgery.promise == "lossy" for step in steps)
    earlier = "the file as opened" if before is workspace.start else "the graph before this step"
    name = earlier if reference is None else "the reference"
    engine, baseline = Engine(bundle, workspace.runtime_options), Engine(others, workspace.runtime_options)
    (other,), (model,) = others.values(), bundle.values()
    test_case = graphs.FileCase.of(model, other, given)
    parity, pairs = graphs.compare(test_case, engine, baseline, is_lossy, name)
    samples = Samples(
        parity,
        pairs,
        None if given else lambda targets, _: build_file_cases(bundle, test_case, targets),
        is_lossy,
        other=name,
        baseline=baseline,
        vocab_sizes=list(find_table_sizes(model.graph).values()),
    )
    return Checking(workspace, engine, steps, samples).conclude()


def _of_a_module(workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]) -> Parity:
    """After `extract`. The inputs are those of the whole model or, for a module with one input, `hidden_states=`."""
    assert bundle.extracted is not None
    whole, engine = bundle.extracted.whole, Engine(bundle, workspace.runtime_options)
    given = {**(inputs if isinstance(inputs, Mapping) else {}), **keywords}
    if whole.text is None and whole.forward is None:
        if reference is not None or not isinstance(inputs, Mapping | None):
            raise Error("This module came from a plain file. Pass only arrays, by that file's input names.")
        return extracted.compare(engine, bundle.extracted, None, collect_arrays(inputs, keywords))
    if STATE in given:
        return extracted.compare_alone(engine, bundle.extracted, workspace.pytorch(reference), given)
    test_case: Any = _compare_samples(workspace, whole, inputs, reference, keywords).parity.test_case
    return extracted.compare(engine, bundle.extracted, test_case.in_one_pass() if whole.text else test_case, {})


def _check_steps_on_module(workspace: Workspace, bundle: Bundle, parity: Parity) -> Parity:
    """The module met only the inputs of the samples, so a user's exact steps on it are tried as on a plain file."""
    steps = [step for step in _list_steps(workspace, bundle) if step.before.extracted]
    if not parity.ok or all(step.surgery.definition.is_built_in for step in steps):
        return parity
    with suppress(Error):
        # Dummy inputs need not fit together in a module, and then say nothing.
        if not (on_dummies := _of_a_file(workspace, bundle, steps[0].before, {}, None)).ok:
            return on_dummies
    return parity
