"""Let the parity of a plain graph follow `rename`, `cast_ports` and `cut`.

A value is known by its original name in every state of a graph. Test inputs are drawn for the interface as it was at
first, since their names and types say what they mean, and are then taken to the present one. An input that was an inner
value gets what the reference computes there, and the reference is cut in the same places as the graph.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.data.inputs import cast_safely
from nbtools.graph.analysis.embedding_tables import find_table_sizes
from nbtools.graph.cutting import count_cuts, cut_graph
from nbtools.graph.port_casts import find_cast_ports
from nbtools.graph.renames import original_names, with_names
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.parity.cases.files import build_file_cases, widen_range
from nbtools.parity.cases.targets import Targets
from nbtools.parity.files import FileCase
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions

# Dummy floats lie near 1, and would all round to the same few integers.
_INTEGERS_PER_UNIT = 40


def map_original_values(model: ir.Model) -> dict[str, ir.Value]:
    """Map the original name of each value of the main graph to the value."""
    graph, originals = model.graph, original_names(model)
    inner = (value for node in graph for value in node.outputs if value.name)
    values = (*graph.initializers.values(), *inner, *graph.inputs, *graph.outputs)
    return {originals.get(name_of(value), name_of(value)): value for value in values}


def list_original_names(model: ir.Model, values: Iterable[ir.Value]) -> list[str]:
    originals = original_names(model)
    return [originals.get(name_of(value), name_of(value)) for value in values]


def has_values_of(other: ir.Model, model: ir.Model) -> bool:
    """Tell whether `other` has a value for each input and output of `model`."""
    ports = list_original_names(model, (*required_inputs(model.graph), *model.graph.outputs))
    return map_original_values(other).keys() >= set(ports)


def cut_like(bundle: Bundle, state: Bundle) -> Bundle:
    """Cut the graph in `state` at the inputs and outputs of the one in `bundle`, if a cut lies between the two."""
    ((part, model),) = bundle.items()
    other = state[part] if part in state else _get_model(state)
    if count_cuts(other) >= count_cuts(model):
        return state
    copy = snapshot(other)
    values, cast = map_original_values(copy), find_cast_ports(model)
    inputs, outputs = (
        {
            values[name]: ours
            for ours, name in zip(side, list_original_names(model, side), strict=True)
            if name in values
        }
        for side in (required_inputs(model.graph), list(model.graph.outputs))
    )
    for value, ours in inputs.items():
        # A file need not declare the types and shapes of its inner values.
        if value not in required_inputs(copy.graph):
            value.type = value.type or (ir.TensorType(cast[ours]) if ours in cast else ours.type)
            value.shape = ours.shape
    return Bundle({part: _reduce(copy, list(inputs), list(outputs)) if outputs else other}, lossy=state.lossy)


def _reduce(copy: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    for value in outputs:
        # ONNX Runtime would hold an output to a shape that is stale.
        if not value.is_graph_input() and not value.is_initializer():
            value.shape = None
    cut_graph(copy, inputs, outputs)
    return copy


class FileCases:
    """The sample and the further test cases on which the plain graph in `bundle` is compared with `other`.

    Attributes:
        baseline: The reference, cut as the graph is.
        sample: The user's inputs, completed with dummy inputs.
        vocab_sizes: The lengths of the tables in which inputs are looked up.
    """

    def __init__(
        self, bundle: Bundle, other: Bundle, wholes: Sequence[Bundle], given: Mapping[str, Any], options: RuntimeOptions
    ) -> None:
        """`wholes` are the states before each cut of the session, which can compute the inputs that those made."""
        (self._model,), self._bundle = bundle.values(), bundle
        self.baseline = cut_like(bundle, other)
        # An export's graphs need inputs that fit together, so the caller takes those from a real run.
        other = self.baseline if other.spec.is_exported else other
        wholes = [state for state in wholes if not state.spec.is_exported]
        self._inputs = required_inputs(self._model.graph)
        known = {*map(name_of, self._model.graph.inputs), *list_original_names(self._model, self._inputs)}
        known.update(name_of(value) for state in (other, *wholes) for value in _get_model(state).graph.inputs)
        if unknown := [name for name in given if name not in known]:
            raise unknown_name_error("input", unknown[0], map(name_of, self._model.graph.inputs))
        self._probe: Engine | None = None
        self._probed: list[str] = []
        if not self._draw_on_whole(other, wholes, given, options):
            self._probe = None
            self._draw_on(self._model, _get_model(self.baseline), given)
        self.vocab_sizes = list(find_table_sizes(self._drawn.interface.graph).values())

    def build(self, targets: Targets, has_hand_edit: bool = False) -> Iterator[FileCase]:
        """Yield the further test cases. A hand edit may have added, moved or removed a bound, such as a `Clip`'s."""
        cases = build_file_cases(self._bundle, self._drawn, targets)
        first = list(islice(cases, 1))
        for drawn in chain(first, cases, map(widen_range, first if has_hand_edit else ())):
            if (case := self._try_to_translate(drawn)) is not None:
                yield case

    def _draw_on_whole(
        self, other: Bundle, wholes: Sequence[Bundle], given: Mapping[str, Any], options: RuntimeOptions
    ) -> bool:
        """Draw the inputs of a whole graph and take the inner values from its run, unless the user gave those."""
        wanted = list_original_names(self._model, self._inputs)
        states = [state for state in (other, *wholes) if count_cuts(_get_model(state)) < count_cuts(self._model)]
        states = [state for state in states if map_original_values(_get_model(state)).keys() >= set(wanted)]
        if not states:
            return False
        # The least cut one has the real inputs. Of equals, the reference comes first.
        source = snapshot(_get_model(min(states, key=lambda state: count_cuts(_get_model(state)))))
        values = map_original_values(source)
        inner = {name_of(ours): values[name] for ours, name in zip(self._inputs, wanted, strict=True)}
        inner = {name: value for name, value in inner.items() if value not in required_inputs(source.graph)}
        if not inner or not inner.keys().isdisjoint(given):
            return False
        whole = snapshot(source)
        self._probed = list(inner)
        self._probe = Engine(Bundle({"whole graph": _reduce(source, [], list(inner.values()))}), options)
        self._draw_on(whole, whole, given)
        # A later step may have fixed the shapes.
        return self._fits(self.sample)

    def _draw_on(self, model: ir.Model, other: ir.Model, given: Mapping[str, Any]) -> None:
        ours = original_names(self._model)
        self._drawn = FileCase.of(_restore_interface(model), other, {ours.get(k, k): v for k, v in given.items()})
        self.sample = self._translate(self._drawn)

    def _try_to_translate(self, drawn: FileCase) -> FileCase | None:
        """A test case on which the whole graph fails, as the reference would, says nothing."""
        try:
            case = self._translate(drawn)
        except Error:
            return None
        return case if self._probe is None or self._fits(case) else None

    def _translate(self, drawn: FileCase) -> FileCase:
        """Take a test case from the first interface to the present one."""
        feeds, given, cast = dict(drawn.feeds), set(drawn.given), find_cast_ports(self._model)
        inputs = list(self._model.graph.inputs)
        ours = dict(zip(map(name_of, inputs), list_original_names(self._model, inputs), strict=True))
        feeds |= {name: drawn.feeds[first] for name, first in ours.items() if first in drawn.feeds}
        if self._probe is not None:
            feeds |= dict(zip(self._probed, drawn.actual(self._probe).values(), strict=True))
        dtypes = {name_of(value): value.dtype.numpy() for value in inputs if value in cast and value.dtype}
        for name, dtype in ((name, dtype) for name, dtype in dtypes.items() if name in feeds):
            # Both sides get the rounded values, so that the rounding of an input needs no tolerance.
            feeds[name] = cast_safely(name, feeds[name], dtype) if ours[name] in given else _round(feeds[name], dtype)
        given |= {name for name, first in ours.items() if first in drawn.given}
        return replace(drawn, interface=self._model, feeds=feeds, given=frozenset(given))

    def _fits(self, case: FileCase) -> bool:
        arrays = [(dims_of(value), case.feeds.get(name_of(value))) for value in self._inputs]
        return all(
            len(dims) == array.ndim
            and all(not isinstance(dim, int) or dim in (size, -1) for dim, size in zip(dims, array.shape, strict=True))
            for dims, array in arrays
            if dims is not None and isinstance(array, np.ndarray)
        )


def _get_model(state: Bundle) -> ir.Model:
    (model,) = state.values()
    return model


def _restore_interface(model: ir.Model) -> ir.Model:
    """Give the inputs their first names and types. The result is only for drawing inputs, and need not be valid."""
    restored = with_names(model, original_names(model))
    if find_cast_ports(restored):
        restored = snapshot(restored)
        for value, dtype in find_cast_ports(restored).items():
            value.type = ir.TensorType(dtype)
    return restored


def _round(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert drawn values to the nearest ones that `dtype` holds."""
    if dtype.kind == "b":
        return np.asarray(array > 0.5)
    if dtype.kind == "f":
        return np.asarray(np.clip(array, np.finfo(dtype).min, np.finfo(dtype).max), dtype)
    is_whole = array.dtype.kind != "f" or np.array_equal(array, np.rint(array))
    spread = array.astype(np.float64) if is_whole else np.rint(array * np.float64(_INTEGERS_PER_UNIT))
    return np.asarray(np.clip(spread, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)
