"""Engines whose graphs have extra inputs or outputs, which the code that runs them does not have to know about."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import name_of
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner, RuntimeOptions

Listener = Callable[[str, str, np.ndarray], None]
"""Receives the name of the graph, the name of a value, and its array."""


class ProbingEngine(Engine):
    """Hands the values that `is_watched` picks in each main graph to `listener`, after every run."""

    runs_in_chunks = False

    def __init__(
        self,
        bundle: Bundle,
        runtime_options: RuntimeOptions,
        is_watched: Callable[[ir.Value], bool],
        listener: Listener,
    ) -> None:
        super().__init__(bundle, runtime_options)
        self._is_watched = is_watched
        self._listener = listener

    def runner(self, part: str) -> Runner:
        if part not in self._runners:
            model = self.bundle[part]
            values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
            names = [name_of(value) for value in values if value.name and self._is_watched(value)]
            self._runners[part] = _ProbingRunner(model, self.runtime_options, part, names, self._listener)
        return self._runners[part]


class _ProbingRunner(Runner):
    """Runs a copy of the graph in which the watched values are outputs too."""

    def __init__(
        self, model: ir.Model, runtime_options: RuntimeOptions, part: str, names: list[str], listener: Listener
    ) -> None:
        self._watched = names
        self._listener = listener
        self._added = set(names) - set(map(name_of, (*model.graph.inputs, *model.graph.outputs)))
        exposed = snapshot(model)
        shapes = {value: value.shape for node in exposed.graph for value in node.outputs if value.name in self._added}
        for value in shapes:
            # A shape that an earlier surgery left stale would be checked on an output.
            value.shape = None
            exposed.graph.outputs.append(value)
        super().__init__(exposed, runtime_options, part)
        # The memory estimate needs the shapes back.
        for value, shape in shapes.items():
            value.shape = shape
        self.model = model

    def run(self, feeds: Mapping[str, Any], **kwargs: Any) -> dict[str, np.ndarray]:
        results = super().run(feeds, **kwargs)
        for name in self._watched:
            array = results.pop(name) if name in self._added else results.get(name, feeds.get(name))
            if isinstance(array, np.ndarray):
                self._listener(self._part, name, array)
        return results


class SwitchableEngine(Engine):
    """Runs `parts` in place of the bundle's graphs. Their extra input is fed from `switches`, which may be changed."""

    def __init__(
        self,
        bundle: Bundle,
        runtime_options: RuntimeOptions,
        parts: Mapping[str, ir.Model],
        switches: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__(bundle, runtime_options)
        self._parts = parts
        self._switches = switches

    def runner(self, part: str) -> Runner:
        if part not in self._runners:
            self._runners[part] = _SwitchableRunner(self._parts[part], self.runtime_options, part, self._switches)
            self._runners[part].model = self.bundle[part]
        return self._runners[part]


class _SwitchableRunner(Runner):
    """Adds the current switches to the inputs of each run."""

    def __init__(
        self, model: ir.Model, runtime_options: RuntimeOptions, part: str, switches: Mapping[str, np.ndarray]
    ) -> None:
        super().__init__(model, runtime_options, part)
        self._switches = switches

    def run(self, feeds: Mapping[str, Any], *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        # Copies, since a binding takes an array that it has seen to be unchanged.
        switches = {name: array.copy() for name, array in self._switches.items()}
        return super().run({**feeds, **switches}, *args, **kwargs)
