"""Prepare a copy of a model for a target, check it against the original, and plan its folder."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.folder_plan import FolderPlan, name_data_file
from nbtools.bundle.storage.manifest import SavedPrecision, SavedTarget
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.io.writing import fits_a_protobuf
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.definition import Definition
from nbtools.surgery.perform import BundleEditor
from nbtools.targets.card.model_card import ModelCard, describe_step
from nbtools.targets.target import Target
from nbtools.tasks.task import Task


def prepare_for_target(
    target: Target, bundle: Bundle, task: Task, recipe: Recipe, parity: str | None, runtime_options: RuntimeOptions
) -> tuple[Bundle, FolderPlan]:
    """Return the graphs to save, and the plan of their folder. `parity` describes the last check of `bundle`."""
    target.check(bundle, task)
    with progress.task(f"Preparing for {target.name}"):
        editor = BundleEditor(Definition(save, "interface", edits_bundle=True)(), bundle)
        target.edit(editor, task)
        edited = editor.bundle
        lowest = find_lowest_runtime(edited.values())
        if target.own_runtime and lowest.release > target.own_runtime:
            remedy = "Undo the step behind that. If the model was loaded, export it again and replay its recipe."
            raise target.refuse(f"it needs {lowest}, and the program brings an older one", remedy)
        if edited is not bundle:
            _check_against_session(target, edited, bundle, task, replace(runtime_options, packs_weights=False))
    graph_files = {part: target.name_graph_file(part, edited) for part in edited}
    data_files = {part: name_data_file(file) for part, file in graph_files.items() if not fits_a_protobuf(edited[part])}
    steps = tuple(map(describe_step, recipe.steps))
    record = SavedPrecision(tuple(graph_files.values()), tuple(data_files.values()), steps, parity, lowest.version)
    precision = target.name_precision(edited)
    card = ModelCard(target, edited, task, graph_files, tuple(editor.notes), record)
    return edited, FolderPlan(
        target=SavedTarget(target.name, card.edits),
        graph_files=graph_files,
        data_files=data_files if target.downloads_by_name else None,
        precision=None if precision is None else (precision, record),
        parity=parity,
        write_files=partial(target.write_files, edited, task),
        write_card=card.write,
    )


def save(editor: BundleEditor) -> None:
    """Stands for a surgery, so that the nodes which a target adds say where they came from."""


def _check_against_session(target: Target, edited: Bundle, bundle: Bundle, task: Task, options: RuntimeOptions) -> None:
    """The edits are exact, so the tolerance is the exact one, also for a lossy model."""
    progress.report("comparing with the session")
    expected, actual = (
        task.run_test_batch(Engine(each, options), target.reads_all_logits)
        for each in (bundle, target.with_consumer_cache_layout(edited))
    )
    for name, array in expected.items():
        has_its_shape = name in actual and actual[name].shape == array.shape
        error = max_error(actual[name], array) if has_its_shape else float("inf")
        if not error <= (tolerance := compute_tolerance(array)):
            raise Error(
                f"After the edits that {target.name} needs, {name} differ from the session's by {error:.2g}, where "
                f"the tolerance is {tolerance:.2g}. Nothing was saved. Undo any step that changed the inputs or the "
                "attention, or save for the default target."
            )
