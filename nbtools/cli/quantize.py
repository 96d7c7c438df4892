"""`nbtools quantize`: quantize a model to a budget of error or of size, and save it."""

from __future__ import annotations

from pathlib import Path

from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.cli.outputs import validate_output
from nbtools.session import opening
from nbtools.session.saving import list_target_edits
from nbtools.session.session import Session
from nbtools.surgery.parameters import read_calibration
from nbtools.targets import get_target


def run(
    model: str,
    output: str,
    calibration: str | None,
    max_kl: float | None,
    max_bytes: int | None,
    target: str,
    overwrite: bool,
) -> bool:
    """Run the command. A budget that cannot be met is an error, and nothing is saved."""
    folder, consumer = validate_output(output), get_target(target)
    examples = read_calibration(calibration)
    session = _open_model(model)
    consumer.check(session.bundle, session.task)
    print(session.quantize(max_kl=max_kl, max_bytes=max_bytes, calibration=examples))
    session.save(folder, target=target, overwrite=overwrite)
    for edit in list_target_edits(folder):
        print(edit)
    print(f"Saved {folder}")
    return True


def _open_model(model: str) -> Session:
    """Load a saved folder or an ONNX file, and export anything else."""
    path = Path(model).expanduser()
    if path.suffix == ".onnx" or (path / MANIFEST).exists():
        return opening.load(path)
    from nbtools.session.exporting import export

    return export(model)
