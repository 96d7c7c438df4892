"""What parity does after the samples: the test cases, each exact step, and finding the cause of a failure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.parity import attribution
from nbtools.parity.case import Pair, ParityCase
from nbtools.parity.cases.targets import Targets, Weights, find_targets, tables_of_graphs, weights_of_model
from nbtools.parity.checks import Check, LossyCheck, StateCheck
from nbtools.parity.history import StepLog, StepRecord
from nbtools.parity.result import Parity
from nbtools.parity.verdict import with_case_count, with_cases
from nbtools.runtime.engine import Engine, restore_names


@dataclass(frozen=True)
class Samples:
    """The verdict on the samples or on the user's inputs, with what it takes to go on from there."""

    parity: Parity
    pairs: Sequence[Pair]
    build_cases: Callable[[Targets, bool], Iterable[ParityCase]] | None
    """`None` if the user gave inputs. The flag asks for inputs like real ones, as a lossy graph needs."""
    is_lossy: bool
    other: str = "PyTorch"
    baseline: Engine | None = None
    """For a plain file: the graph that stands in for PyTorch."""
    max_kl: float | None = None
    vocab_sizes: Sequence[int] = ()
    positions: int | None = None
    rerun: Callable[[Bundle], Parity] | None = None
    """Compares another state on the same samples."""


class Checking:
    def __init__(self, log: StepLog, engine: Engine, steps: Sequence[StepRecord], samples: Samples) -> None:
        """`steps` lead to the state in `engine`, from the session's start or from the plain file to compare with."""
        assert samples.parity.test_case is not None
        self._log, self._engine, self._steps, self._samples = log, engine, steps, samples
        self._test_case = samples.parity.test_case
        self._floors = engine.bundle.spec.min_tolerances
        self._targets: Targets | None = None

    def conclude(self) -> Parity:
        """The exact steps come first, since a lossy budget must neither excuse their faults nor be blamed for them."""
        parity = self._samples.parity
        for steps in self._find_exact_runs():
            if (parity := self._check_exact_run(parity, steps)).cases[-1].has_failed:
                return parity
        if self._samples.build_cases and (parity.ok or parity.finding in ("different search", "incomplete")):
            parity = self._run_cases(parity)
        if parity.ok or parity.finding == "incomplete":
            return with_case_count(parity)
        return _with_cause(parity, self._find_cause(parity))

    def _find_exact_runs(self) -> Iterator[list[StepRecord]]:
        """The stretches of exact steps that a comparison with PyTorch cannot hold to the exact tolerance.

        In a lossy history these are all of them, though built-in steps before a later lossy one are left to its budget.
        Otherwise they are the steps after one that added an output, which PyTorch does not have.
        """

        def is_boundary(step: StepRecord) -> bool:
            return step.surgery.promise == "lossy" or _adds_outputs(step)

        for is_one, group in groupby(self._steps, is_boundary):
            steps = list(group)
            is_users = any(not step.surgery.definition.is_built_in for step in steps)
            follows_lossy = steps[0].before.lossy and steps[-1] is self._steps[-1]
            is_needed = (
                (is_users or follows_lossy) if self._samples.is_lossy else is_users and steps[0] is not self._steps[0]
            )
            if not is_one and is_needed:
                yield steps

    def _check_exact_run(self, parity: Parity, steps: list[StepRecord]) -> Parity:
        name = f"the model before step {steps[0].number}"
        check = StateCheck(name, self._load(steps[0].before), self._floors)
        report = check.run_all(self._list_trials(), self._load(steps[-1].after))
        parity = with_cases(parity, report, "broken", name)
        if report.failed is None:
            return parity
        culprit = self._find_faulty_step(steps, check, report.failed, starts_right=True)
        assert culprit is not None
        return _with_cause(parity, f"{attribution.blame_step(culprit)} An exact step gets no lossy budget.")

    def _list_trials(self) -> Iterable[ParityCase]:
        build = self._samples.build_cases
        return chain([self._test_case], build(self._find_targets(), False) if build else ())

    def _run_cases(self, parity: Parity) -> Parity:
        samples = self._samples
        assert samples.build_cases is not None
        test_cases = samples.build_cases(self._find_targets(), samples.is_lossy)
        if samples.is_lossy:
            check: Check = LossyCheck(samples.other, samples.pairs, samples.max_kl, samples.baseline)
        else:
            check = self._build_exact_check()
        return with_cases(
            parity, check.run_all(test_cases, self._engine), "damaged" if samples.is_lossy else "broken", check.name
        )

    def _build_exact_check(self) -> Check:
        samples = self._samples
        kind = StateCheck if samples.baseline else Check
        return kind(samples.other, samples.baseline, self._floors).having_seen(samples.pairs)

    def _find_cause(self, parity: Parity) -> str:
        assert parity.test_case is not None
        if parity.finding == "different search":
            return self._find_cause_of_search()
        exact = [step for step in self._steps if not step.after.lossy] if self._samples.is_lossy else self._steps
        check = self._build_exact_check()
        if self._samples.is_lossy:
            # A fault that the model had before its first lossy step is not that step's.
            before = self._steps[len(exact)].before if len(exact) < len(self._steps) else self._engine.bundle
            if before.lossy or not check.run(parity.test_case, self._load(before)).has_failed:
                return attribution.blame_lossy_steps(self._steps) if self._engine.bundle.lossy else ""
        starts_right = (
            self._samples.baseline is not None and bool(exact) and exact[0].before is self._samples.baseline.bundle
        )
        if step := self._find_faulty_step(exact, check, parity.test_case, starts_right):
            return attribution.blame_step(step)
        return attribution.blame_start(self._log, parity.test_case, bool(self._steps))

    def _find_cause_of_search(self) -> str:
        """The logits pass, so unless the settings differ the fault lies on a path that only generation takes."""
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
        self, steps: Sequence[StepRecord], check: Check, test_case: ParityCase, starts_right: bool
    ) -> StepRecord | None:
        return attribution.find_faulty_step(
            steps, lambda state: check.run(test_case, self._load(state)).has_failed, starts_right
        )

    def _find_targets(self) -> Targets:
        if self._targets is None:
            bundle, samples = self._engine.bundle, self._samples
            self._targets = find_targets(bundle, self._list_changes(), samples.vocab_sizes, samples.positions)
        return self._targets

    def _list_changes(self) -> Iterator[tuple[Weights, Weights]]:
        """A later step may quantize a table, and so hide from the comparison with the other side what a user's did."""
        for step in (step for step in self._steps if not step.surgery.definition.is_built_in):
            yield tables_of_graphs(step.before.inside), tables_of_graphs(step.after.inside)
        baseline = self._samples.baseline
        others = tables_of_graphs(baseline.bundle) if baseline else weights_of_model(self._test_case.model)
        yield others, tables_of_graphs(self._engine.bundle)

    def _load(self, state: Bundle) -> Engine:
        if state.inside is self._engine.bundle:
            return self._engine
        return Engine(restore_names(state.inside), self._engine.runtime_options)


def _adds_outputs(step: StepRecord) -> bool:
    """Outputs for which neither PyTorch nor the state before has a counterpart, such as an exposed value."""

    def count(bundle: Bundle) -> int:
        return sum(
            value.name not in bundle.ports.get(part, {}) for part in bundle for value in bundle[part].graph.outputs
        )

    before, after = step.before.inside, step.after.inside
    has_more_attentions = any(after.named(part, Role.CROSS_ATTENTION) for part in after) > any(
        before.named(part, Role.CROSS_ATTENTION) for part in before
    )
    return before.keys() == after.keys() and (count(after) > count(before) or has_more_attentions)


def _with_cause(parity: Parity, cause: str) -> Parity:
    return replace(parity, verdict=f"{parity.verdict} {cause}".strip())
