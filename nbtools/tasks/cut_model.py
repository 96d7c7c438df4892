"""Compare a graph that `cut` made with the model before the cut, where its reference lacks the values for that.

PyTorch has no names for inner values, and a file as it was opened has none for those that a later step added. So the
model before the cut is compared with the reference, and then stands in for it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle, ExtractedModule
from nbtools.data.dummy_inputs import collect_arrays
from nbtools.graph.cutting import count_cuts
from nbtools.graph.values import name_of, required_inputs
from nbtools.parity.edited_files import has_values_of, list_original_names, map_original_values
from nbtools.parity.extracted import capture_in_whole_model
from nbtools.parity.history import StepLog
from nbtools.parity.result import Parity
from nbtools.runtime.engine import restore_names
from nbtools.surgery import cut
from nbtools.tasks.exported import ExportedTask
from nbtools.tasks.task import Keywords, ParityContext


def list_uncut_states(log: StepLog, bundle: Bundle, since: Bundle | None = None) -> list[Bundle]:
    """List the state before each cut that led to `bundle`, oldest first."""
    steps = (step for step in log.list_steps(bundle, since) if step.surgery.definition is cut)
    return [step.before for step in steps if _count_all_cuts(step.after) > _count_all_cuts(step.before)]


def _count_all_cuts(state: Bundle) -> int:
    return sum(map(count_cuts, state.values()))


def find_stand_in(log: StepLog, bundle: Bundle, other: Bundle | None, since: Bundle | None) -> Bundle | None:
    """Find the state to compare with in place of the reference, if that is needed.

    `other` is the reference if that is a graph, and `since` the state that it is, if any.
    """
    ((part, model),) = bundle.items()
    uncut = list_uncut_states(log, bundle, since)
    if not uncut or (other is not None and has_values_of(next(iter(other.values())), model)):
        return None
    whole = next((state for state in uncut if has_values_of(state[part], model)), uncut[-1])
    return None if whole is since else whole


def has_pytorch_reference(log: StepLog, bundle: Bundle, reference: Any) -> bool:
    """Tell whether `bundle` was cut from an export, and `reference` is no ONNX model to use in place of PyTorch."""
    is_graph = isinstance(reference, onnx.ModelProto | ir.Model) or hasattr(reference, "bundle")
    is_file = isinstance(reference, str | os.PathLike) and os.fspath(reference).endswith(".onnx")
    return log.start.spec.is_exported and bool(list_uncut_states(log, bundle)) and not is_graph and not is_file


def compare_through(
    context: ParityContext,
    bundle: Bundle,
    whole: Bundle,
    check_whole: Callable[[Any, Keywords], Parity],
    compare_cut: Callable[[Keywords], Parity],
    inputs: Any,
    keywords: Keywords,
) -> Parity:
    """Check `whole`, and then the cut graph against it. The user's inputs are those of either."""
    (model,) = bundle.values()
    passed = {**(inputs if isinstance(inputs, Mapping) else {}), **keywords}
    is_for_cut = isinstance(inputs, Mapping | None) and passed.keys() <= set(map(name_of, model.graph.inputs))
    of_whole = check_whole(None, {}) if is_for_cut else check_whole(inputs, keywords)
    if not of_whole.ok:
        return replace(of_whole, verdict=f"The model before the cut fails already. {of_whole.verdict}")
    if is_for_cut and passed:
        given = collect_arrays(inputs, keywords)
    elif whole.spec.is_exported:
        given = _capture_inputs(context, bundle, whole, of_whole)
    else:
        names = set(map(name_of, next(iter(whole.values())).graph.inputs))
        given = collect_arrays({name: each for name, each in passed.items() if name in names}, {})
    of_cut = compare_cut(given)
    # The cut graph is no more exact than what it is compared with.
    finding = of_whole.finding if of_cut.finding == "rounding" else of_cut.finding
    return replace(of_cut, finding=finding, verdict=f"{of_cut.verdict} Before the cut: {of_whole.verdict}")


def _capture_inputs(context: ParityContext, bundle: Bundle, whole: Bundle, parity: Parity) -> dict[str, Any]:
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
