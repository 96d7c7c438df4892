"""`s.evaluate`: check its arguments, find the reference, and hand both to the task's evaluator."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbtools.base import progress
from nbtools.base.arguments import refuse_misspelt, to_python
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.loading import load_bundle, open_graphs
from nbtools.bundle.storage.manifest import find_manifest
from nbtools.data.batches import list_input_shapes, split_batch
from nbtools.evaluation.evaluator import run_evaluation
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.evaluation.labels import collect_labels
from nbtools.evaluation.result import Evaluation
from nbtools.runtime.engine import Engine
from nbtools.session.workspace import Workspace
from nbtools.tasks import find_task_type
from nbtools.tasks.cut_model import list_uncut_states


def evaluate(
    workspace: Workspace,
    states: Sequence[Bundle],
    data: Any,
    labels: Any,
    reference: Any,
    batch_size: Any,
    keywords: Mapping[str, Any],
) -> Evaluation:
    """Evaluate the last of `states`, which are those of the history from its start."""
    bundle, batch_size = states[-1], to_python(batch_size)
    refuse_misspelt(keywords, "labels", "reference", "batch_size")
    if hasattr(data, "named_parameters") or hasattr(labels, "named_parameters"):
        raise Error("evaluate() takes the data and its labels first. Pass the model as reference=.")
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise Error(f"batch_size must be a whole number of 1 or more, not {batch_size!r:.40}.")
    task = workspace.task_of(bundle)
    with progress.task("Evaluating"):
        (examples, own), kind = task.load_data(_split_rows(data, bundle), labels if isinstance(labels, str) else None)
        if not isinstance(labels, str | None):
            own = None if labels is False else collect_labels(labels, len(examples))
        job = Job(bundle, examples, kind, own, labels is None, batch_size, keywords)
        engines = workspace.engines
        graphs = EvaluatedModel("ONNX", engines.get(bundle), engines.get_single_file(bundle))
        other = _find_reference_graphs(workspace, states, reference)
        if other and (engine := other.single_file or other.engine) and engine.bundle is bundle:
            job.warn("There is no earlier state of this model, so it is compared with itself. Name a reference.")
        # The labels are checked first, since loading a PyTorch model takes a while.
        evaluator = task.create_evaluator(job, graphs, other)
        if other is None:
            other = EvaluatedModel("PyTorch", model=workspace.load_reference(reference))
        return run_evaluation(evaluator, graphs, other)


def _split_rows(data: Any, bundle: Bundle) -> Any:
    """Make an example of each row of one large batch, such as a tokenizer's output for all the texts."""
    if not isinstance(data, Mapping):
        return data
    shapes = list_input_shapes(bundle.values())
    if bundle.spec.is_exported:
        # An export pads a single row to its fixed batch size.
        shapes = {name: [None, *dims[1:]] if dims else dims for name, dims in shapes.items()}
    return split_batch(data, shapes)


def _find_reference_graphs(workspace: Workspace, states: Sequence[Bundle], reference: Any) -> EvaluatedModel | None:
    """Return the graphs to compare with, or `None` if that is a PyTorch model."""
    bundle = states[-1]
    task_type, has_pytorch_model = find_task_type(bundle), workspace.task_of(bundle).has_pytorch_model
    if reference is None:
        if has_pytorch_model and workspace.has_reference:
            return None
        # `extract` and `cut` make another model, which is compared with its own first state.
        uncut = list_uncut_states(workspace.log, bundle)
        first = next(at + 1 for at, state in enumerate(states) if state is uncut[-1]) if uncut else 0
        number = next(at for at in range(first, len(states)) if find_task_type(states[at]) is task_type)
        other = states[number]
        name = f"the graph after step {number}" if number else "the model as opened"
    else:
        name, other = "the reference", _open_bundle(reference)
        if other is None and has_pytorch_model:
            return None
        if not has_pytorch_model:
            other = Bundle(dict(open_graphs(reference) if other is None else other))
        elif find_task_type(other) is not task_type or other.origin.task != bundle.origin.task:
            raise Error("The reference is another kind of model. Pass a session or a saved folder of this one.")
    options = workspace.engines.runtime_options
    return EvaluatedModel(name, Engine(other.inside, options), Engine(other, options) if other.search else None)


def _open_bundle(reference: Any) -> Any:
    """Return the graphs of a session or of a folder that nbtools saved, and otherwise `None`."""
    if isinstance(bundle := getattr(reference, "bundle", reference), Bundle):
        return bundle
    if isinstance(reference, str | os.PathLike) and os.path.isdir(os.path.expanduser(reference)):  # noqa: PTH111, PTH112
        folder = Path(reference).expanduser()
        return load_bundle(folder).bundle if find_manifest(folder) else None
    return None
