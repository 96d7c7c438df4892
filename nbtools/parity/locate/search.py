"""Find the first module whose output departs from PyTorch's.

Nothing has to be recorded at export, or kept up by surgeries. A module is right if the graph computes its output
anywhere. If it does not, the module is either at fault or was fused away, and what happens downstream tells which.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.graph.provenance import common_module, is_inside, module_of, source_of, step_of
from nbtools.graph.values import name_of
from nbtools.parity.case import ParityCase
from nbtools.parity.locate.activations import Call, Observed, Rows, record
from nbtools.parity.locate.location import Depth, Location
from nbtools.parity.locate.wiring import Wiring, is_parameter
from nbtools.runtime.engine import Engine

# Relative errors. A second, closer look is taken only if the outputs are wrong and the first finds no jump.
_NOISE = 2e-5
_ALLOWED_WHEN_RIGHT = 1e-3
_ALLOWED_WHEN_WRONG = 2e-4
_MOST_ALLOWED = 5e-3
_JUMP = 10
# Beyond this, a value may be no faulty copy of a module's output, but another quantity of the same width.
_UNRELATED = 0.3


def locate(test_case: ParityCase, engine: Engine, is_wrong: bool) -> Location | None:
    """`is_wrong` says whether the model's outputs differ by more than rounding."""
    with progress.task("Locating"):
        wiring, calls = Wiring(engine.bundle), record(test_case)
        values = Observed(
            test_case, engine, wiring, {rows.width for call in calls for rows in (*call.inputs, call.output)}
        )
        search = _settled(partial(_Search, calls, values, wiring, is_wrong=is_wrong), is_wrong)
    if search.first is None and not is_wrong:
        return None
    module, name = next(_wrong_tables(test_case.model, calls, wiring), None) or search.culprit()
    depths = {reading: Depth(reading.path, reading.error) for reading in search.readings}
    first = depths[search.first] if search.first else None
    source, part = source_of(wiring.makers[name]), wiring.parts[name]
    return Location(module, source, part, first, tuple(depths.values()), search.allowed, engine.bundle)


def _settled(search_with: Callable[[float], _Search], is_wrong: bool) -> _Search:
    """A fault makes the error jump. Rounding that a model magnifies creeps over the bound, which is then raised."""
    search = search_with(_ALLOWED_WHEN_WRONG if is_wrong else _ALLOWED_WHEN_RIGHT)
    if is_wrong and (search.first is None or search.creeps):
        closer = search_with(_NOISE)
        if search.first is None or not closer.creeps:
            return closer
    while search.creeps and search.allowed < _MOST_ALLOWED:
        looser = search_with(3 * search.allowed)
        if looser.first is None and is_wrong:
            break
        search = looser
    return search


def _wrong_tables(model: Any, calls: Sequence[Call], wiring: Wiring) -> Iterator[tuple[str, str]]:
    """Modules that are never called, since others read their weights, have no output. So those are compared."""
    called, named = {path for call in calls for path in call.paths}, model.named_parameters(remove_duplicate=False)
    parameters = dict(named)
    in_use = {id(each) for name, each in parameters.items() if name.rpartition(".")[0] in called}
    for name, node in wiring.makers.items():
        for value in filter(None, node.inputs):
            if value.const_value is None or value.name not in parameters or id(parameters[value.name]) in in_use:
                continue
            ours, theirs = value.const_value.numpy(), parameters[value.name].detach().numpy()
            is_comparable = ours.dtype == theirs.dtype and ours.size == theirs.size
            if is_comparable and not any(np.array_equal(ours, each) for each in (theirs, theirs.T)):
                yield name_of(value).rpartition(".")[0], name


@dataclass(frozen=True, eq=False)
class _Reading:
    """A call, and the value of the graph that comes nearest to its output."""

    index: int
    path: str
    name: str
    error: float


class _Search:
    def __init__(self, calls: Sequence[Call], values: Observed, wiring: Wiring, allowed: float, is_wrong: bool) -> None:
        self._calls, self._values, self._wiring, self.allowed = calls, values, wiring, allowed
        self._confirmed: dict[str, int] = {}
        """The values that PyTorch also computed, each with the first call that shows it."""
        self._exact: set[str] = set()
        self._right: set[Call] = set()
        matches = [self._match(index, call) for index, call in enumerate(calls)]
        found = [match or self._miss(index, calls[index]) for index, match in enumerate(matches)]
        readings = [reading for reading in found if reading]
        near_misses = [reading for reading in readings if allowed < reading.error < _UNRELATED]
        for reading in near_misses:
            self._doubt_holders_of(reading)
        self._wrong = wiring.results - self._confirmed.keys() if is_wrong else set()
        harmful = self._harmful({reading.name for reading in near_misses})
        self.readings = [reading for reading in readings if reading.error <= allowed or reading.name in harmful]
        self.first = next((reading for reading in self.readings if reading.error > allowed), None)

    @property
    def creeps(self) -> bool:
        """Whether the first departure may be rounding: it is no jump, or it is slight and a jump comes later."""
        if self.first is None or self.first.error > _MOST_ALLOWED:
            return False
        errors, at = np.array([reading.error for reading in self.readings]), self.readings.index(self.first)
        jumps = errors >= _JUMP * np.maximum.accumulate([0, *errors[:-1]])
        return not jumps[at] or bool(jumps[at + 1 :].any())

    def _doubt_holders_of(self, reading: _Reading) -> None:
        """A stack of several heads is confirmed by any one of them, yet it is wrong if it also holds a wrong one."""
        rows = self._values.like(self._calls[reading.index].output)[reading.name]
        for name in self._values.equal_to(rows, _NOISE):
            self._confirmed.pop(name, None)

    def _harmful(self, near_misses: set[str]) -> set[str]:
        """A value that only looks like a module's output leads nowhere but to values that are right.

        A slight fault may fade on its way, so for a near miss any trace of it downstream is enough.
        """
        is_confirmed = self._confirmed.__contains__
        traces = self._wiring.feeding(near_misses | (self._confirmed.keys() - self._exact))
        slight = near_misses & self._wiring.upstream(traces - self._confirmed.keys(), is_confirmed)
        return self._wiring.upstream(slight | self._wrong, is_confirmed)

    def _match(self, index: int, call: Call) -> _Reading | None:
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
        path = next((path for path in call.paths if name in self._wiring.leaving.get(path, ())), call.paths[0])
        return _Reading(index, path, name, errors[name])

    def _confirm(self, index: int, rows: Rows) -> dict[str, float]:
        errors = self._values.equal_to(rows, self.allowed)
        for name, error in errors.items():
            self._confirmed[name] = min(index, self._confirmed.get(name, index))
            if error <= _NOISE:
                self._exact.add(name)
        return errors

    def _miss(self, index: int, call: Call) -> _Reading | None:
        """Among the values that leave the module and are not accounted for."""
        candidates, forms = self._values.like(call.output), [call.output, *filter(None, [call.unbiased])]
        readings = (
            _Reading(index, path, name, min(form.error_of(candidates[name]) for form in forms))
            for path in call.paths
            for name in sorted(self._wiring.leaving.get(path, ()))
            if name in candidates and name not in self._confirmed and len(call.output.telling)
        )
        return min(readings, key=lambda reading: reading.error, default=None)

    def culprit(self) -> tuple[str, str]:
        """The smallest module around all that lies between what is right and the first error, and a value of it."""
        wiring, first = self._wiring, self.first
        if first is None and not self._wrong:
            return "", next(name for name in reversed(wiring.makers) if name in wiring.results)
        cleared = wiring.upstream(name for name, index in self._confirmed.items() if not first or index <= first.index)
        ends = {first.name} if first else self._wrong - cleared or self._wrong
        region = wiring.upstream(ends, lambda name: name in cleared or name not in wiring.activations)
        nodes = {name: node for name, node in wiring.makers.items() if name in region}
        # A node with a subgraph stands for many modules, and lies in none.
        modules = [module_of(node) for node in nodes.values() if node.op_type != "If"]
        modules += [owner for node in nodes.values() if step_of(node) for owner in self._owners(node)]
        if first:
            modules += [first.path, *self._unseen_feeders(first)]
        module = first.path if first and self._is_alone_at_fault(first) else common_module(modules)

        def promise(name: str) -> tuple[bool, bool, bool]:
            is_earlier = (
                first is not None and first.path != module and not is_inside(module_of(nodes[name]), first.path)
            )
            return bool(source_of(nodes[name])), is_earlier, any(map(is_parameter, nodes[name].inputs))

        return module, max(nodes, key=promise)

    def _is_alone_at_fault(self, first: _Reading) -> bool:
        """A layer whose input is right and whose output is not, whichever nodes have taken over its work."""
        call = self._calls[first.index]
        return call.is_leaf and bool(call.inputs) and bool(self._values.equal_to(call.inputs[0], self.allowed))

    def _owners(self, node: ir.Node) -> Iterator[str]:
        """The modules whose parameters a fused node has taken over, unless they are known to be right."""
        owners = {name_of(value).rpartition(".")[0] for value in node.inputs if value and is_parameter(value)}
        return (path for call in self._calls if call not in self._right for path in call.paths if path in owners)

    def _unseen_feeders(self, first: _Reading) -> Iterator[str]:
        """Layers that the graph does not show at all, and whose output PyTorch hands straight to the wrong module."""
        seen, taken = {reading.index for reading in self.readings}, self._calls[first.index].inputs
        for index, call in enumerate(self._calls[: first.index]):
            feeds = index not in seen and call.is_leaf and any(map(call.output.is_same, taken))
            if feeds and not any(map(call.output.is_same, call.inputs)):
                yield call.paths[0]
