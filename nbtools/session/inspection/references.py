"""What an inspection is compared with: another state or file, or PyTorch. Each runs when it is first asked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.precision import differs_in_precision
from nbtools.graph.numbers.results import Deviation
from nbtools.graph.values import name_of
from nbtools.parity.locate.counterparts import RunComparison
from nbtools.parity.locate.location import Location
from nbtools.parity.locate.nodes import locate_node
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.recorder import RecordedStep, Recorder
from nbtools.tasks.inspection import InspectedCall


class Reference(Protocol):
    name: str
    note: str
    """Which values have an error."""

    def measure(self, recorder: Recorder, step: RecordedStep, run: GraphRun, value: ir.Value) -> Deviation | None:
        """Measure a value of `run`, which belongs to `step`. Return `None` if it has no counterpart."""

    def locate(self, recorder: Recorder, step: RecordedStep, run: GraphRun) -> Location | None: ...


class GraphReference:
    """Other graphs, which run the same call. In a generation they are fed the same tokens."""

    note = "Nodes whose outputs have no counterpart there are left out."

    def __init__(self, call: InspectedCall, bundle: Bundle, name: str) -> None:
        self.name = name
        self._call = call
        self._bundle = bundle
        self._steps: list[RecordedStep] | None = None
        self._comparisons: dict[GraphRun, RunComparison] = {}

    def measure(self, recorder: Recorder, step: RecordedStep, run: GraphRun, value: ir.Value) -> Deviation | None:
        comparison = self._compare(recorder, step, run)
        if (gap := comparison.measure(value)) is None:
            return None
        return Deviation(gap.relative, gap.largest, name_of(comparison.counterparts[value]), self.name)

    def locate(self, recorder: Recorder, step: RecordedStep, run: GraphRun) -> Location | None:
        comparison = self._compare(recorder, step, run)
        if not any(
            comparison.counterparts.get(each) or comparison.find_namesake(each) for each in run.model.graph.outputs
        ):
            raise Error(f"The {run.part} shares no output with {self.name}, so no departure can be traced back.")
        is_lossy = differs_in_precision(run.model, comparison.reference.model)
        return locate_node(recorder.bundle, run, comparison, self.name, is_lossy)

    def _compare(self, recorder: Recorder, step: RecordedStep, run: GraphRun) -> RunComparison:
        if self._steps is None:
            other = Recorder(self._bundle, recorder.runtime_options)
            with progress.task("Running the reference"):
                self._call.run(other)
            self._steps = other.steps
        if run not in self._comparisons:
            theirs = self._find_run(recorder, step, run, self._steps)
            slots, rows = _count_rows(recorder.bundle, run), _count_rows(self._bundle, theirs)
            self._comparisons[run] = RunComparison(run, theirs, *((slots, rows) if slots > rows > 0 else ()))
        return self._comparisons[run]

    def _find_run(self, recorder: Recorder, step: RecordedStep, run: GraphRun, steps: list[RecordedStep]) -> GraphRun:
        """Find the reference's run that did the same work. A decoder's graph may have another name there."""
        number = [each for each in recorder.steps if _is_same_work(each, step)].index(step)
        for other in [each for each in steps if _is_same_work(each, step)][number : number + 1]:
            same = [each for each in other.runs if each.part == run.part]
            if same or run is step.runs[-1]:
                return (same or other.runs)[-1]
        raise Error(
            f"No run of {self.name} did the work of the {run.part} in this step: their tokens differ by now, or they "
            "split the work differently. Look at an earlier step, or pass the PyTorch model as reference=."
        )


class PyTorchReference:
    """The PyTorch model, whose module outputs are matched with the graphs' values by their numbers."""

    name = "PyTorch"
    note = "Only the nodes that compute a module's output have one."

    def __init__(self, call: InspectedCall, load_model: Callable[[], Any]) -> None:
        self._call = call
        self._load_model = load_model
        self._deviations: dict[GraphRun, dict[str, Deviation]] = {}

    def measure(self, recorder: Recorder, step: RecordedStep, run: GraphRun, value: ir.Value) -> Deviation | None:
        if run not in self._deviations:
            preload("nbtools.parity.locate.search")
            from nbtools.parity.locate.search import measure_values

            with progress.task("Running PyTorch"):
                found = measure_values(self._call.build_case(self._load_model(), step.tokens), recorder.bundle, run)
            self._deviations[run] = {
                name: Deviation(each.error, None, each.module, self.name) for name, each in found.items()
            }
        return self._deviations[run].get(name_of(value))

    def locate(self, recorder: Recorder, step: RecordedStep, run: GraphRun) -> Location | None:
        """Look for NaNs alone. `Parity.locate` is the call that searches PyTorch's modules."""
        return locate_node(recorder.bundle, run)


def _count_rows(bundle: Bundle, run: GraphRun) -> int:
    tokens = (value for value in run.inputs if value.name in bundle.named(run.part, Role.TOKENS))
    return next((shape[0] for value in tokens if (shape := run.get_shape(value))), 0)


def _is_same_work(step: RecordedStep, other: RecordedStep) -> bool:
    is_same_span = (step.past_length, step.length) == (other.past_length, other.length)
    return is_same_span and np.array_equal(np.asarray(step.tokens), np.asarray(other.tokens))
