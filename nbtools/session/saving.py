"""Save a session for a target, as a folder or as one file, together with its failed parity checks."""

from __future__ import annotations

import inspect
import re
import warnings
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.base.interpreter import deferring_full_collections
from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.manifest import FailedParity, find_manifest
from nbtools.bundle.storage.saving import can_embed_weights, save_bundle
from nbtools.bundle.storage.standalone import StandaloneFile
from nbtools.session.state import SessionState
from nbtools.session.workspace import Workspace
from nbtools.targets import DEFAULT_TARGET, TARGETS
from nbtools.targets.preparing import prepare_for_target
from nbtools.targets.target import Target, TargetError

_NAME_DIGITS = 8


class FailedParityWarning(UserWarning):
    """A model was saved although parity has failed on it."""


@deferring_full_collections(may_collect_first=False)
def save_session(
    session: SessionState, workspace: Workspace, folder: Path, target: Target, overwrite: bool
) -> list[FailedParity]:
    """Save the current state, and return the failed parity checks that hold for it."""
    if folder.suffix == ".onnx" and not folder.is_dir():
        _save_one_file(session, folder, target, overwrite)
        return session.failures
    start, verdicts = session.lineage.start, workspace.verdicts
    if earlier := find_manifest(folder):
        # An export that is run again gives the same graphs, and what was found against them still holds.
        verdicts.add_saved(earlier.failures, start.spec.is_exported)
    steps, recipe = [*session.history, *session.undone], session.recipe.steps
    states = [(Recipe(recipe[: len(recipe) - len(session.history)]), start)]
    for step in steps:
        states.append((Recipe((*states[-1][0].steps, step.surgery.recipe_step)), step.after))
    failures = session.failures
    parity = verdicts.describe_last_parity([start, *(step.after for step in session.history)])
    options = workspace.engines.runtime_options
    bundle, plan = prepare_for_target(target, session.bundle, session.task, session.recipe, parity, options)
    save_bundle(bundle, session.recipe, folder, plan, session.lineage, failures, states, overwrite=overwrite)
    return failures


def _save_one_file(session: SessionState, file: Path, target: Target, overwrite: bool) -> None:
    bundle, cannot = session.bundle, f"The model cannot be saved as the one file {file}"
    if target.name != DEFAULT_TARGET:
        raise Error(f"{cannot}: {target.name} loads a folder. Give the name of a folder.")
    if len(bundle) > 1:
        raise Error(
            f"{cannot}: it has {len(bundle)} graphs. Give the name of a folder. "
            "For a model that generates text, S.generation_loop() also joins them."
        )
    if not can_embed_weights(bundle):
        raise Error(f"{cannot}: its weights need a data file, as all past 2 GB do. Give the name of a folder.")
    StandaloneFile(file, session.lineage.fingerprint, overwrite).write(bundle)


def warn_of_failures(folder: Path, failures: list[FailedParity]) -> None:
    """Warn at the user's call of `save`. `warnings.warn` would stay silent when a cell is run again."""
    caller = inspect.stack(context=0)[2]
    message = " ".join([f"The model was saved to {folder}, with this on record.", *map(str, failures)])
    warnings.warn_explicit(message, FailedParityWarning, caller.filename, caller.lineno)


def list_target_edits(folder: Path) -> tuple[str, ...]:
    """List what a saved folder's target has changed in it."""
    return saved.target.edits if folder.is_dir() and (saved := find_manifest(folder)) else ()


def find_target_obstacles(session: SessionState) -> dict[str, str | None]:
    """For each target, say why it cannot take the current graphs, or give `None` if it can."""
    obstacles: dict[str, str | None] = dict.fromkeys(TARGETS)
    for name, target in TARGETS.items():
        try:
            target.check(session.bundle, session.task)
        except Error as error:
            obstacles[name] = error.reason if isinstance(error, TargetError) else str(error)
    return obstacles


def suggest_name(session: SessionState, parent: Path) -> str:
    """Propose a name for a folder in `parent` that differs for each model."""
    origin = session.bundle.origin
    if origin.hub_id:
        name = origin.hub_id.rpartition("/")[2]
        earlier = find_manifest(parent / name)
        if not (parent / name).exists() or (earlier and earlier.fingerprint == session.lineage.fingerprint):
            return name
    else:
        name = re.sub(r"[^\w.-]+", "-", origin.model_class or "model", flags=re.ASCII).strip("-.")[:80]
    return f"{name}-{session.lineage.fingerprint[:_NAME_DIGITS]}"
