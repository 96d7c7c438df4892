"""Fetch the numbers on the card of a selection: one of its values or weights, or its attention weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.numbers.results import Deviation, HeatMap, Numbers, ValueSummary
from nbtools.graph.numbers.weights import map_weight, summarize_weight
from nbtools.graph.view.scene import get_weight
from nbtools.graph.view.viewer import Selected


@dataclass(frozen=True)
class Subject:
    """Something about a selection that has numbers."""

    role: Literal["attention", "output", "input", "weight", "value"]
    target: ir.Value | ir.Node

    @property
    def name(self) -> str:
        return "weights by head" if self.role == "attention" else self.target.name or ""


@dataclass(frozen=True)
class Reading:
    """The numbers of one subject.

    Attributes:
        subjects: All that the selection offers.
        subject: The one that was read; `None` if there is none.
        problem: Why something is missing.
        awaits_deviation: Whether `add_deviation` is still to come. It is apart, since it may have to load PyTorch.
        deviation_problem: Why there is no deviation.
    """

    subjects: Sequence[Subject]
    subject: Subject | None = None
    summary: ValueSummary | None = None
    heat_map: HeatMap | None = None
    problem: str = ""
    awaits_deviation: bool = False
    deviation: Deviation | None = None
    deviation_problem: str = ""


def list_subjects(selected: Selected) -> list[Subject]:
    """List the selected value, or else a box's outputs, inputs and weights. Those of the KV cache come late."""
    if (value := selected.value) is not None or selected.box is None:
        return [] if value is None else [Subject("value" if get_weight(value) is None else "weight", value)]
    outputs = sorted((edge.value for edge in selected.box.outputs), key=ir.Value.is_graph_output)
    inputs = [edge.value for edge in selected.box.inputs if edge]
    subjects = [
        *(Subject("output" if get_weight(value) is None else "weight", value) for value in outputs if value.name),
        *(Subject("input", value) for value in inputs if get_weight(value) is None),
        *(Subject("weight", value) for value in inputs if get_weight(value) is not None),
    ]
    return list(dict.fromkeys(subjects))


def read_numbers(
    selected: Selected, numbers: Numbers | None, subject: Subject | None = None, index: Sequence[int] = ()
) -> Reading:
    """Read the slice at `index` of `subject`. By default that is the first with numbers: without a run, a weight."""
    subjects, attention, problem = list_subjects(selected), None, ""
    node = selected.box.content if selected.box and selected.value is None else None
    if numbers is not None and isinstance(node, ir.Node):
        try:
            attention = numbers.map_attention(node, index if subject is None or subject.target is node else ())
        except Error as error:
            problem = str(error)
        if attention is not None or problem:
            subjects.insert(0, Subject("attention", node))
    available = (each for each in subjects if numbers is not None or each.role == "weight")
    if (subject := subject if subject in subjects else next(available, next(iter(subjects), None))) is None:
        return Reading(subjects, problem="It has no values.")
    if isinstance(value := subject.target, ir.Node):
        return Reading(subjects, subject, heat_map=attention, problem=problem)
    return _read_value(Reading(subjects, subject), value, numbers, index)


def _read_value(reading: Reading, value: ir.Value, numbers: Numbers | None, index: Sequence[int]) -> Reading:
    try:
        if get_weight(value) is not None:
            reading = replace(reading, summary=summarize_weight(value))
            return replace(reading, heat_map=map_weight(value, index))
        if numbers is None:
            return replace(reading, problem="This value is computed, so it has numbers only after a run.")
        reading = replace(reading, summary=numbers.summarize_value(value), awaits_deviation=True)
        return replace(reading, heat_map=numbers.map_value(value, index))
    except Error as error:
        # The slice may not exist in this step of the run.
        return _read_value(reading, value, numbers, ()) if any(index) else replace(reading, problem=str(error))


def add_deviation(reading: Reading, numbers: Numbers) -> Reading:
    """Add the error against the reference, or the reason why there is none."""
    value = reading.subject.target if reading.subject else None
    assert isinstance(value, ir.Value)
    try:
        return replace(reading, awaits_deviation=False, deviation=numbers.measure_deviation(value))
    except Error as error:
        return replace(reading, awaits_deviation=False, deviation_problem=str(error))
