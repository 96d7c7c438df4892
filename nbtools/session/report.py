"""A session's story as one offline HTML file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtools.base.display import present
from nbtools.base.errors import explained

if TYPE_CHECKING:
    from nbtools.session.session import Session


def write_report(session: Session, file: Path, parity: bool, reference: Any) -> Path:
    results: list[object] = [session, session.view()]
    for step in session.history:
        results += [step, step.view()]
    if parity:
        results.append(session.parity(reference=reference))
    with explained(f"The report cannot be written to {file}", "Choose a file in a folder that you can write to."):
        file.write_text(present("document", results, "nbtools report"), encoding="utf-8")
    return file
