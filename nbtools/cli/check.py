"""`nbtools check`: compare a saved folder with its PyTorch model."""

from __future__ import annotations

from pathlib import Path

from nbtools.base.errors import Error
from nbtools.cli.verdict import check_parity
from nbtools.render.page import printable
from nbtools.session import opening


def run(folder: str, reference: str | None, max_kl: float | None) -> bool:
    """Print the failures that the folder records and a new parity check, and tell whether that passed."""
    if folder.endswith(".onnx") and Path(folder).is_file():
        raise Error(f"{folder} is one graph, which does not say what its inputs are for. Name the saved folder.")
    session = opening.load(folder)
    if reference is None and session.bundle.origin.hub_id is None:
        raise Error(f"{folder} records no hub id to compare with. Name its model with --reference.")
    for failure in session.failures:
        print(f"Recorded in {folder}: {printable(str(failure))}")
    return check_parity(session, reference, max_kl)
