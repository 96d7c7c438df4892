"""Complete a parity check after the samples: check the exact steps, run the test cases, and explain a failure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.port_casts import list_float16_casts
from nbtools.parity import attribution
from nbtools.parity.case import Pair, ParityCase
from nbtools.parity.cases.targets import Targets, Weights, collect_graph_tables, collect_model_weights, find_targets
from nbtools.parity.checks import CaseChecker, LossyChecker, StateChecker
from nbtools.parity.history import StepLog, StepRecord
from nbtools.parity.port_rounding import count_port_roundings
from nbtools.parity.result import Parity
from nbtools.parity.verdict import add_case_results, note_case_count
from nbtools.runtime.engine import Engine, restore_names
from nbtools.surgery import cast_ports


@dataclass(frozen=True)
class Samples:
    """The comparison on the built-in samples or the user's inputs, with what the further checks need."""

    parity: Parity
    pairs: Sequence[Pair]
    build_cases: Callable[[Targets, bool], Iterable[ParityCase]] | None
    """Builds the test cases, on realistic inputs if the flag is set, as a lossy graph needs. `None` for user inputs."""
    is_lossy: bool
    other: str = "PyTorch"
    """What a verdict calls the reference."""
    baseline: Engine | None = None
    """For a plain file: the graph that stands in for PyTorch."""
    max_kl: float | None = None
    vocab_sizes: Sequence[int] = ()
    positions: int | None = None
    """The length of the model's position table."""
    rerun: Callable[[Bundle], Parity] | None = None
    """Compares another state on the same samples."""
    adapt: Callable[[Bundle], Bundle] = lambda state: state
    """Makes an earlier state take these samples, where a later step has cut the graph."""
    is_lossy_as_opened: bool = False
    """Whether the file and its reference differed in precision before any step."""


class ParityChecker:
    """Takes a verdict on the samples to the final one."""

    def __init__(self, log: StepLog, engine: Engine, steps: Sequence[StepRecord], samples: Samples) -> None:
        """`steps` lead to the state in `engine`, from the session's start or from the plain file to compare with."""
        assert samples.parity.test_case is not None
        self._log = log
        self._engine = engine
        self._steps = steps
        self._samples = samples
        self._test_case = samples.parity.test_case
        self._min_tolerances = engine.bundle.spec.min_tolerances
        self._targets: Targets | None = None

    def conclude(self) -> Parity:
        """Return the final verdict.

        The exact steps are checked first, since a lossy budget must neither excuse their faults nor be blamed for them.
        """
        parity = self._samples.parity
        for steps in self._find_exact_runs():
            parity = self._check_exact_run(parity, steps)
            if parity.cases[-1].has_failed:
                return parity
        if self._samples.build_cases and (parity.ok or parity.finding in ("different search", "incomplete")):
            parity = self._run_cases(parity)
        if parity.ok or parity.finding == "incomplete":
            return note_case_count(parity)
        return _append_cause(parity, self._find_cause(parity))

    def _find_exact_runs(self) -> Iterator[list[StepRecord]]:
        """Find the runs of consecutive exact steps that have to be compared with the state before them.

        PyTorch cannot hold a step to the exact tolerance once the model is lossy, or has an output that PyTorch lacks.
        Nor can it once an input or output is rounded to float16. Built-in steps are trusted further than hand edits and
        the user's own: they are checked only at the end of a lossy history.
        """

        def is_boundary(step: StepRecord) -> bool:
            return step.surgery.promise == "lossy" or _adds_outputs(step) or _casts_to_float16(step)

        for are_boundaries, group in groupby(self._steps, is_boundary):
            if are_boundaries:
                continue
            steps = list(group)
            has_user_step = any(not step.surgery.definition.is_trusted for step in steps)
            if self._samples.is_lossy:
                ends_lossy_history = steps[0].before.lossy and steps[-1] is self._steps[-1]
                if has_user_step or ends_lossy_history:
                    yield steps
            elif has_user_step and (steps[0] is not self._steps[0] or count_port_roundings(self._engine.bundle)):
                yield steps

    def _check_exact_run(self, parity: Parity, steps: list[StepRecord]) -> Parity:
        """Compare the state after `steps` with the one before them, and name the step at fault if they differ."""
        name = f"the model before step {steps[0].number}"
        checker = StateChecker(name, self._load(steps[0].before), self._min_tolerances)
        report = checker.run_all(self._list_test_cases(), self._load(steps[-1].after))
        parity = add_case_results(parity, report, "broken", name)
        if report.failed is None:
            return parity
        culprit = self._find_faulty_step(steps, checker, report.failed, starts_right=True)
        assert culprit is not None
        kind = "A hand edit" if culprit.surgery.definition.is_hand_edit else "An exact step"
        return _append_cause(parity, f"{attribution.blame_step(culprit)} {kind} gets no lossy budget.")

    def _list_test_cases(self) -> Iterable[ParityCase]:
        build = self._samples.build_cases
        return chain([self._test_case], build(self._find_targets(), False) if build else ())

    def _run_cases(self, parity: Parity) -> Parity:
        samples = self._samples
        assert samples.build_cases is not None
        test_cases = samples.build_cases(self._find_targets(), samples.is_lossy)
        if samples.is_lossy:
            checker: CaseChecker = LossyChecker(samples.other, samples.pairs, samples.max_kl, samples.baseline)
        else:
            checker = self._build_exact_checker()
        report = checker.run_all(test_cases, self._engine)
        return add_case_results(parity, report, "damaged" if samples.is_lossy else "broken", checker.name)

    def _build_exact_checker(self) -> CaseChecker:
        samples = self._samples
        checker_class = StateChecker if samples.baseline else CaseChecker
        return checker_class(samples.other, samples.baseline, self._min_tolerances).scale_to_samples(samples.pairs)

    def _find_cause(self, parity: Parity) -> str:
        """Return a sentence on what made `parity` fail, or "" if nothing more is known."""
        assert parity.test_case is not None
        if parity.finding == "different search":
            return self._find_cause_of_search()
        if self._samples.is_lossy_as_opened and not self._steps:
            dummies = " These were dummy inputs, so try your own." if self._samples.build_cases else ""
            return f"The file and its reference differ in precision. locate() shows where the error grows.{dummies}"
        exact = [step for step in self._steps if not step.after.lossy] if self._samples.is_lossy else self._steps
        checker = self._build_exact_checker()
        if self._samples.is_lossy:
            # A fault that the model had before its first lossy step is not that step's fault.
            before = self._steps[len(exact)].before if len(exact) < len(self._steps) else self._engine.bundle
            if before.lossy or not checker.run(parity.test_case, self._load(before)).has_failed:
                return attribution.blame_lossy_steps(self._steps) if self._engine.bundle.lossy else ""
        baseline = self._samples.baseline
        starts_right = baseline is not None and bool(exact) and exact[0].before is baseline.bundle
        if step := self._find_faulty_step(exact, checker, parity.test_case, starts_right):
            return attribution.blame_step(step)
        return attribution.blame_start(self._log, parity.test_case, bool(self._steps))

    def _find_cause_of_search(self) -> str:
        """Explain different texts from equal logits. Unless the settings differ, a path that only generation takes is
        wrong.
        """
        rerun = self._samples.rerun
        if rerun is None:
            return ""

        def fails(state: Bundle) -> bool:
            try:
                return rerun(state).finding == "different search"
            except Error:
                # These settings are for the later state, such as a single file's seed.
                return False

        if step := attribution.find_faulty_step(self._steps, fails, starts_right=False):
            return attribution.blame_step(step)
        return (
            "The settings are the same, and no step of this session is the cause: the two generate in different ways."
        )

    def _find_faulty_step(
        self, steps: Sequence[StepRecord], checker: CaseChecker, test_case: ParityCase, starts_right: bool
    ) -> StepRecord | None:
        return attribution.find_faulty_step(
            steps, lambda state: checker.run(test_case, self._load(state)).has_failed, starts_right
        )

    def _find_targets(self) -> Targets:
        if self._targets is None:
            bundle = self._engine.bundle
            samples = self._samples
            self._targets = find_targets(bundle, self._list_changes(), samples.vocab_sizes, samples.positions)
        return self._targets

    def _list_changes(self) -> Iterator[tuple[Weights, Weights]]:
        """Yield the embedding tables before and after each change in which to look for altered rows.

        A user's steps are listed one by one, since a later step may quantize a table and so hide what they did.
        """
        for step in (step for step in self._steps if not step.surgery.definition.is_trusted):
            yield collect_graph_tables(step.before.inside), collect_graph_tables(step.after.inside)
        baseline = self._samples.baseline
        others = collect_graph_tables(baseline.bundle) if baseline else collect_model_weights(self._test_case.model)
        yield others, collect_graph_tables(self._engine.bundle)

    def _load(self, state: Bundle) -> Engine:
        """Return an engine for `state`. The current state's is reused."""
        if state.inside is self._engine.bundle:
            return self._engine
        return Engine(restore_names(self._samples.adapt(state.inside)), self._engine.runtime_options)


def _adds_outputs(step: StepRecord) -> bool:
    """Tell whether the step adds an output that neither PyTorch nor the state before has, such as an exposed value."""

    def count_outputs_without_role(bundle: Bundle) -> int:
        return sum(
            value.name not in bundle.ports.get(part, {}) for part in bundle for value in bundle[part].graph.outputs
        )

    def has_attentions(bundle: Bundle) -> bool:
        return any(bundle.named(part, Role.CROSS_ATTENTION) for part in bundle)

    before, after = step.before.inside, step.after.inside
    if before.keys() != after.keys():
        return False
    return count_outputs_without_role(after) > count_outputs_without_role(before) or (
        has_attentions(after) and not has_attentions(before)
    )


def _casts_to_float16(step: StepRecord) -> bool:
    """Tell whether the step changes which inputs and outputs are rounded to float16."""
    before, after = ([len(list_float16_casts(each)) for each in state.values()] for state in (step.before, step.after))
    return step.surgery.definition is cast_ports and before != after


def _append_cause(parity: Parity, cause: str) -> Parity:
    return replace(parity, verdict=f"{parity.verdict} {cause}".strip())
