"""Find the first module whose output differs from PyTorch's.

Activations are matched by their numbers, so nothing has to be recorded at export or maintained by surgeries. A module
is right if the graph computes its output anywhere. If it does not, the module is either faulty or was fused away, and
the values downstream tell which.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import common_module, is_inside, module_of, source_of, step_of
from nbtools.graph.values import name_of
from nbtools.parity.case import ParityCase, ReferenceCase
from nbtools.parity.locate.activations import GraphActivations, ModuleCall, RowSketch, record_module_calls
from nbtools.parity.locate.dataflow import Dataflow, is_parameter
from nbtools.parity.locate.location import Depth, Location, name_node
from nbtools.runtime.engine import Engine
from nbtools.runtime.probe import Listener, ProbingEngine
from nbtools.runtime.recording.graph_run import GraphRun

if TYPE_CHECKING:
    import torch

# Tolerances for the relative error. The search goes down to the noise level only if it finds no jump in wrong outputs.
_NOISE = 2e-5
_TOLERANCE_WHEN_RIGHT = 1e-3
_TOLERANCE_WHEN_WRONG = 2e-4
_MAX_TOLERANCE = 5e-3
# A fault multiplies the error by at least this, where rounding only lets it drift upwards.
_JUMP = 10
# Beyond this, a value may be an unrelated quantity of the same width, and not a faulty copy of a module's output.
_UNRELATED = 0.3


def locate(test_case: ParityCase, engine: Engine, is_wrong: bool) -> Location | None:
    """Find the faulty module, if any. `is_wrong` says whether the model's outputs differ by more than rounding."""
    with progress.task("Locating"):
        dataflow = Dataflow(engine.bundle)
        calls = record_module_calls(test_case)
        probe = partial(
            ProbingEngine, engine.bundle, engine.runtime_options, lambda each: each.name in dataflow.watched
        )
        values = GraphActivations(lambda capture: test_case.actual(probe(capture)), dataflow, calls)
        search = _search_until_settled(partial(_Search, calls, values, dataflow, is_wrong=is_wrong), is_wrong)
    if search.first is None and not is_wrong:
        return None
    module, name = next(_find_wrong_tables(test_case.model, calls, dataflow), None) or search.find_culprit()
    depths = {match: Depth(match.path, match.error) for match in search.matches}
    first = depths[search.first] if search.first else None
    node, part = dataflow.producers[name], dataflow.parts[name]
    found = (first, tuple(depths.values()), search.tolerance)
    return Location(module, source_of(node), part, *found, engine.bundle, name_node(node), node.op_type)


def measure_values(test_case: ReferenceCase, bundle: Bundle, run: GraphRun) -> dict[str, Depth]:
    """Measure each value of a recorded run that is the output of a PyTorch module, by its name."""
    dataflow = Dataflow(Bundle({run.part: run.model}, {run.part: bundle.ports.get(run.part, {})}))
    calls = record_module_calls(test_case)

    def hand_over(capture: Listener) -> None:
        for value in (value for node in run.nodes for value in node.outputs if value.name in dataflow.watched):
            if isinstance(array := run.fetch(value), np.ndarray):
                capture(run.part, name_of(value), array)

    search = _Search(calls, GraphActivations(hand_over, dataflow, calls), dataflow, _TOLERANCE_WHEN_WRONG, True)
    return {match.name: Depth(match.path, match.error) for match in reversed(search.matches)}


def _search_until_settled(search_with: Callable[[float], _Search], is_wrong: bool) -> _Search:
    """Search at the tolerance that tells a fault from rounding.

    A fault makes the error jump. Rounding that a model magnifies drifts over the tolerance, which is then raised.
    """
    search = search_with(_TOLERANCE_WHEN_WRONG if is_wrong else _TOLERANCE_WHEN_RIGHT)
    if is_wrong and (search.first is None or search.may_be_rounding):
        closer = search_with(_NOISE)
        if search.first is None or not closer.may_be_rounding:
            return closer
    while search.may_be_rounding and search.tolerance < _MAX_TOLERANCE:
        looser = search_with(3 * search.tolerance)
        if looser.first is None and is_wrong:
            break
        search = looser
    return search


def _find_wrong_tables(
    model: torch.nn.Module, calls: Sequence[ModuleCall], dataflow: Dataflow
) -> Iterator[tuple[str, str]]:
    """Yield each module that is never called and whose weight differs, with a value that reads the weight.

    Such a module has no output to compare, because other modules read its weight directly.
    """
    called = {path for call in calls for path in call.paths}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    in_use = {id(each) for name, each in parameters.items() if name.rpartition(".")[0] in called}
    for name, node in dataflow.producers.items():
        for value in filter(None, node.inputs):
            if value.const_value is None or value.name not in parameters or id(parameters[value.name]) in in_use:
                continue
            ours, theirs = value.const_value.numpy(), parameters[value.name].detach().numpy()
            is_comparable = ours.dtype == theirs.dtype and ours.size == theirs.size
            if is_comparable and not any(np.array_equal(ours, each) for each in (theirs, theirs.T)):
                yield name_of(value).rpartition(".")[0], name


@dataclass(frozen=True, eq=False)
class _Match:
    """A module call, and the value of the graph that comes nearest to its output."""

    index: int
    path: str
    name: str
    error: float


class _Search:
    """One attempt at a given tolerance to match every module call with a value of the graphs."""

    def __init__(
        self,
        calls: Sequence[ModuleCall],
        values: GraphActivations,
        dataflow: Dataflow,
        tolerance: float,
        is_wrong: bool,
    ) -> None:
        self._calls = calls
        self._values = values
        self._dataflow = dataflow
        self.tolerance = tolerance
        self._confirmed: dict[str, int] = {}
        """The values that PyTorch also computed, each with the first call that shows it."""
        self._exact: set[str] = set()
        self._right: set[ModuleCall] = set()
        exact = [self._find_exact(index, call) for index, call in enumerate(calls)]
        found = [match or self._find_nearest(index, calls[index]) for index, match in enumerate(exact)]
        matches = [match for match in found if match]
        near_misses = [match for match in matches if tolerance < match.error < _UNRELATED]
        for match in near_misses:
            self._unconfirm_containers(match)
        self._wrong = dataflow.graph_outputs - self._confirmed.keys() if is_wrong else set()
        consequential = self._find_consequential({match.name for match in near_misses})
        self.matches = [match for match in matches if match.error <= tolerance or match.name in consequential]
        self.first = next((match for match in self.matches if match.error > tolerance), None)

    @property
    def may_be_rounding(self) -> bool:
        """Whether the first difference may be rounding: it is no jump, or it is slight and a jump comes later."""
        if self.first is None or self.first.error > _MAX_TOLERANCE:
            return False
        errors = np.array([match.error for match in self.matches])
        at = self.matches.index(self.first)
        jumps = errors >= _JUMP * np.maximum.accumulate([0, *errors[:-1]])
        return not jumps[at] or bool(jumps[at + 1 :].any())

    def _unconfirm_containers(self, match: _Match) -> None:
        """Withdraw the confirmation of any value that contains this wrong one.

        A stack of several heads is confirmed by any one of them, yet it is wrong if another of them is.
        """
        rows = self._values.get_same_width(self._calls[match.index].output)[match.name]
        for name in self._values.find_matches(rows, _NOISE):
            self._confirmed.pop(name, None)

    def _find_consequential(self, near_misses: set[str]) -> set[str]:
        """Find the values whose error has an effect downstream.

        A value that only resembles a module's output leads to nothing but right values. A slight fault may fade on its
        way, so for a near miss any trace of it downstream is enough.
        """
        is_confirmed = self._confirmed.__contains__
        traces = self._dataflow.find_direct_inputs(near_misses | (self._confirmed.keys() - self._exact))
        slight = near_misses & self._dataflow.find_upstream(traces - self._confirmed.keys(), is_confirmed)
        return self._dataflow.find_upstream(slight | self._wrong, is_confirmed)

    def _find_exact(self, index: int, call: ModuleCall) -> _Match | None:
        """Confirm the values that equal the call's inputs and outputs. Return the best match of its main output."""
        progress.report(f"comparing {call.paths[0]}")
        for rows in call.inputs:
            self._confirm(call.start, rows)
        for rows in call.others:
            self._confirm(index, rows)
        errors = self._confirm(index, call.output)
        if errors:
            self._right.add(call)
        errors = errors or (self._confirm(index, call.unbiased) if call.unbiased else {})
        if not errors:
            return None
        name = min(errors, key=errors.__getitem__)
        path = next((path for path in call.paths if name in self._dataflow.leaving.get(path, ())), call.paths[0])
        return _Match(index, path, name, errors[name])

    def _confirm(self, index: int, rows: RowSketch) -> dict[str, float]:
        errors = self._values.find_matches(rows, self.tolerance)
        for name, error in errors.items():
            self._confirmed[name] = min(index, self._confirmed.get(name, index))
            if error <= _NOISE:
                self._exact.add(name)
        return errors

    def _find_nearest(self, index: int, call: ModuleCall) -> _Match | None:
        """Find the nearest value to an unmatched output, among the unconfirmed values that leave the module."""
        candidates = self._values.get_same_width(call.output)
        forms = [call.output, *filter(None, [call.unbiased])]
        matches = (
            _Match(index, path, name, min(form.measure_error(candidates[name]) for form in forms))
            for path in call.paths
            for name in sorted(self._dataflow.leaving.get(path, ()))
            if name in candidates and name not in self._confirmed and len(call.output.nonzero)
        )
        return min(matches, key=lambda match: match.error, default=None)

    def find_culprit(self) -> tuple[str, str]:
        """Return the smallest module around everything between the right values and the first error.

        Also return the value in it whose source line is the most informative.
        """
        dataflow = self._dataflow
        first = self.first
        if first is None and not self._wrong:
            return "", next(name for name in reversed(dataflow.producers) if name in dataflow.graph_outputs)
        cleared = dataflow.find_upstream(
            name for name, index in self._confirmed.items() if not first or index <= first.index
        )
        ends = {first.name} if first else self._wrong - cleared or self._wrong
        region = dataflow.find_upstream(ends, lambda name: name in cleared or name not in dataflow.activations)
        nodes = {name: node for name, node in dataflow.producers.items() if name in region}
        # A node with a subgraph stands for many modules, and lies in none.
        modules = [module_of(node) for node in nodes.values() if node.op_type != "If"]
        modules += [owner for node in nodes.values() if step_of(node) for owner in self._find_owners(node)]
        if first:
            modules += [first.path, *self._find_missing_feeders(first)]
        module = first.path if first and self._is_alone_at_fault(first) else common_module(modules)

        def rank(name: str) -> tuple[bool, bool, bool]:
            is_earlier = (
                first is not None and first.path != module and not is_inside(module_of(nodes[name]), first.path)
            )
            return bool(source_of(nodes[name])), is_earlier, any(map(is_parameter, nodes[name].inputs))

        return module, max(nodes, key=rank)

    def _is_alone_at_fault(self, first: _Match) -> bool:
        """Tell whether this is a leaf module with a right input and a wrong output, whichever nodes do its work."""
        call = self._calls[first.index]
        return call.is_leaf and bool(call.inputs) and bool(self._values.find_matches(call.inputs[0], self.tolerance))

    def _find_owners(self, node: ir.Node) -> Iterator[str]:
        """Yield the modules whose parameters a fused node has taken over, unless they are known to be right."""
        owners = {name_of(value).rpartition(".")[0] for value in node.inputs if value and is_parameter(value)}
        return (path for call in self._calls if call not in self._right for path in call.paths if path in owners)

    def _find_missing_feeders(self, first: _Match) -> Iterator[str]:
        """Yield the leaf modules that feed the wrong one in PyTorch, and whose output the graph lacks altogether."""
        seen = {match.index for match in self.matches}
        taken = self._calls[first.index].inputs
        for index, call in enumerate(self._calls[: first.index]):
            feeds = index not in seen and call.is_leaf and any(map(call.output.is_same, taken))
            if feeds and not any(map(call.output.is_same, call.inputs)):
                yield call.paths[0]
