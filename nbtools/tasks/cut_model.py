"""Compare a graph that `cut` made with the model before the cut, where its own reference lacks the values that it needs.

PyTorch has no names for inner values, and a file as it was opened has none for those that a later step added. So the
model before the cut is compared with the reference, and then stands in for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.bundle.bundle import Bundle, ExtractedModule
from nbtools.graph.values import name_of, required_inputs
from nbtools.parity.edited_files import has_values_of, list_original_names, map_original_values
from nbtools.parity.extracted import capture_in_whole_model
from nbtools.parity.history import StepLog
from nbtools.parity.result import Parity
from nbtools.runtime.engine import restore_names
from nbtools.surgery import cut
from nbtools.tasks.exported import ExportedTask
from nbtools.tasks.task import ParityContext


def list_uncut_states(log: StepLog, bundle: Bundle, since: Bundle | None = None) -> list[Bundle]:
    """List the state before each cut that led to `bundle`, oldest first."""
    return [step.before for step in log.list_steps(bundle, since) if step.surgery.definition is cut and step.matched]


def choose_stand_in(bundle: Bundle, uncut: list[Bundle]) -> Bundle:
    """Choose the earliest of the `uncut` states that has a value for each input and output of the cut graph."""
    ((part, model),) = bundle.items()
    return next((state for state in uncut if has_values_of(state[part], model)), uncut[-1])


def capture_inputs(context: ParityContext, bundle: Bundle, whole: Bundle, parity: Parity) -> Mapping[str, Any]:
    """Run `whole` on the test case of its own `parity`, and return what reaches the inputs of the cut graph."""
    ((part, model),), task = bundle.items(), context.task_of(whole)
    if not isinstance(task, ExportedTask) or parity.test_case is None:
        return {}
    whole, inputs = restore_names(whole), required_inputs(model.graph)
    values = map_original_values(whole[part])
    pairs = zip(map(name_of, inputs), list_original_names(model, inputs), strict=True)
    ports = {name: name_of(values[first]) for name, first in pairs if first in values}
    boundary, test_case = ExtractedModule("what was cut out", whole, part, ports), task.as_single_pass(parity.test_case)
    return capture_in_whole_model(boundary, context.engines.runtime_options, test_case, {}) if ports else {}


def join_verdicts(of_cut: Parity | None, of_whole: Parity) -> Parity:
    """The cut graph passes only if the model before the cut does, and is no more exact than that."""
    if of_cut is None:
        return replace(of_whole, verdict=f"The model before the cut fails already. {of_whole.verdict}")
    finding = of_whole.finding if of_cut.finding == "rounding" else of_cut.finding
    return replace(of_cut, finding=finding, verdict=f"{of_cut.verdict} Before the cut: {of_whole.verdict}")
