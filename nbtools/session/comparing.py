"""`parity`, for each kind of model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbtools.base import progress
from nbtools.base.arguments import kl_budget, refuse_misspelt
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.parity import cutting, graphs
from nbtools.parity.result import Parity
from nbtools.parity.verdict import DEFAULT_MAX_KL, judge_outputs, judge_traces
from nbtools.runtime.engine import Engine
from nbtools.runtime.made_up import given_arrays
from nbtools.surgery.extract import STATE

if TYPE_CHECKING:
    from nbtools.session.workspace import Workspace


def parity_of(
    workspace: Workspace, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]
) -> Parity:
    if hasattr(inputs, "named_parameters"):
        raise Error("The first argument of parity() is what to compare on. Pass the model as reference=.")
    with progress.task("Parity"):
        if bundle.cutting:
            return _of_a_module(workspace, bundle, inputs, reference, keywords)
        if bundle.text is None and bundle.forward is None:
            return _of_a_file(workspace, bundle, before, given_arrays(inputs, keywords), reference)
        refuse_misspelt(keywords, "inputs", "reference", "max_kl")
        budget = None if (given := keywords.pop("max_kl", None)) is None else kl_budget(given)
        # Loaded anew, so that the verdict is on the graphs as they are, even if someone has edited them in place.
        workspace.unload()
        if bundle.text:
            return _of_a_generation(workspace, bundle, inputs, reference, keywords, budget)
        preload("nbtools.parity.forward")
        from nbtools.parity.forward import compare

        return compare(workspace.forward_trial(bundle, inputs, keywords, reference), workspace.engine(bundle), budget)


def _of_a_generation(
    workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any], budget: float | None
) -> Parity:
    generator = workspace.generator_of(bundle)
    from nbtools.generation.limits import check_size
    from nbtools.parity import single_file, text

    request = text.parity_request(generator, bundle.inside, inputs, single_file.without_chance(bundle, keywords))
    check_size(generator.comparable(request), bundle, workspace.placement, is_compared=True)
    measured = text.measure(generator, workspace.engine(bundle), workspace.pytorch(reference), request)
    budget = DEFAULT_MAX_KL if budget is None and bundle.lossy else budget
    return single_file.attributed(judge_traces(measured, budget), bundle, keywords)


def _of_a_file(
    workspace: Workspace, bundle: Bundle, before: Bundle, given: Mapping[str, Any], reference: Any
) -> Parity:
    from nbtools.session.opening import parts_of

    if reference is None and before is bundle:
        raise Error(
            "This file has no PyTorch model behind it, and no step has changed it, so there is nothing to compare. "
            "Use step.parity() on a preview, or pass another ONNX model as reference=."
        )
    if "max_kl" in given:
        raise Error("A plain file does not say which outputs are logits, so it is judged by cosine. Leave max_kl out.")
    others = before if reference is None else parts_of(reference)
    if len(others) != 1:
        raise Error(f"The reference has {len(others)} graphs. Pass one of them: {', '.join(others)}.")
    (other,), (model,) = others.values(), bundle.values()
    gaps, left_out = graphs.measure(other, model, given, workspace.placement)
    earlier = "the file as opened" if before is workspace.start else "the graph before this step"
    return judge_outputs(gaps, left_out, bundle.lossy, earlier if reference is None else "the reference")


def _of_a_module(workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]) -> Parity:
    """After `extract`. The inputs are those of the whole model or, for a module with one input, `hidden_states=`."""
    assert bundle.cutting is not None
    whole, engine = bundle.cutting.whole, Engine(bundle, workspace.placement)
    given = {**(inputs if isinstance(inputs, Mapping) else {}), **keywords}
    if whole.text is None and whole.forward is None:
        if reference is not None or not isinstance(inputs, Mapping | None):
            raise Error("This module came from a plain file. Pass only arrays, by that file's input names.")
        return cutting.compare(engine, bundle.cutting, None, given_arrays(inputs, keywords))
    if STATE in given:
        return cutting.compare_alone(engine, bundle.cutting, workspace.pytorch(reference), given)
    trial: Any = parity_of(workspace, whole, whole, inputs, reference, keywords).trial
    return cutting.compare(engine, bundle.cutting, trial.in_one_pass() if whole.text else trial, {})
