"""Save a session as a folder, together with its failed parity checks."""

from __future__ import annotations

import inspect
import re
import warnings
from pathlib import Path

from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.manifest import FailedParity, find_manifest
from nbtools.bundle.storage.saving import save_bundle
from nbtools.session.state import SessionState
from nbtools.session.verdicts import VerdictLog

_NAME_DIGITS = 8


class FailedParityWarning(UserWarning):
    """A model was saved although parity has failed on it."""


def save_session(session: SessionState, verdicts: VerdictLog, folder: Path, overwrite: bool) -> list[FailedParity]:
    """Save the current state, and return the failed parity checks that the folder records."""
    start = session.lineage.start
    if earlier := find_manifest(folder):
        # An export that is run again gives the same graphs, and what was found against them still holds.
        verdicts.add_saved(earlier.failures, start.spec.is_exported)
    steps, recipe = [*session.history, *session.undone], session.recipe.steps
    states = [(Recipe(recipe[: len(recipe) - len(session.history)]), start)]
    for step in steps:
        states.append((Recipe((*states[-1][0].steps, step.surgery.recipe_step)), step.after))
    failures = session.failures
    save_bundle(session.bundle, session.recipe, folder, session.lineage, failures, states, overwrite=overwrite)
    return failures


def warn_of_failures(folder: Path, failures: list[FailedParity]) -> None:
    """Warn at the user's call of `save`. `warnings.warn` would stay silent when a cell is run again."""
    caller = inspect.stack(context=0)[2]
    message = " ".join([f"The model was saved to {folder}, with this on record.", *map(str, failures)])
    warnings.warn_explicit(message, FailedParityWarning, caller.filename, caller.lineno)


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
