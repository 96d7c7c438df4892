"""`nbtools export`: export, replay a recipe, check and save."""

from __future__ import annotations

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtools.base.errors import Error
from nbtools.base.paths import OverwriteError
from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.manifest import find_manifest
from nbtools.cli.outputs import validate_output
from nbtools.cli.verdict import check_parity
from nbtools.session.saving import FailedParityWarning, list_target_edits
from nbtools.session.session import Session
from nbtools.surgery.definition import read_recipe
from nbtools.surgery.parameters import read_calibration
from nbtools.targets import get_target


def run(
    model: str,
    output: str,
    recipe: str | None,
    calibration: str | None,
    target: str,
    max_kl: float | None,
    overwrite: bool,
    **options: Any,
) -> bool:
    """Run the command, and tell whether parity passed. `options` go to `nb.export`."""
    folder, consumer = validate_output(output), get_target(target)
    steps = Recipe(()) if recipe is None else Recipe.load(recipe)
    # Find a misspelt surgery or missing data before the slow export, and before torch is imported.
    examples = read_calibration(calibration)
    read_recipe(steps, examples, flag="--calibration PATH")
    from nbtools.session.exporting import export

    session = export(model, **options)
    session.replay(steps, calibration=examples)
    print(session)
    consumer.check(session.bundle, session.task)
    try:
        has_passed = check_parity(session, max_kl=max_kl)
    except Error:
        _save_unverified(session, folder, target)
        raise
    if has_passed:
        _save(session, folder, target, overwrite)
    else:
        _save_unverified(session, folder, target)
    return has_passed


def _save_unverified(session: Session, folder: Path, target: str) -> None:
    """Save a failed export for debugging. It replaces only an earlier failure, whatever `--overwrite` says."""
    earlier = find_manifest(folder)
    # A known difference of a search operator is recorded as a failure too, although the command accepts it.
    has_failed = earlier is not None and any(failure.finding != "different search" for failure in earlier.failures)
    replaces_a_failure = has_failed and bool(session.failures)
    if replaces_a_failure or not (folder.is_file() or any(folder.glob("*.onnx")) or any(folder.glob("onnx/*.onnx"))):
        with suppress(OverwriteError):
            _save(session, folder, target, overwrite=False)
            return
    print(f"Nothing was saved, and {folder} is as it was. To look into this export, give it a new folder.")


def _save(session: Session, folder: Path, target: str, overwrite: bool) -> None:
    # The verdict has just been printed.
    with warnings.catch_warnings(action="ignore", category=FailedParityWarning):
        session.save(folder, target=target, overwrite=overwrite)
    for edit in list_target_edits(folder):
        print(edit)
    findings = ", ".join(dict.fromkeys(failure.finding for failure in session.failures))
    print(f"Saved {folder}" + (f", with the verdict of its parity ({findings})." if findings else ""))
