"""Write a session's history, diffs, parity and evaluation as one offline HTML file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtools.base import progress
from nbtools.base.display import present
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import write_atomically
from nbtools.bundle.storage.stamps import HTML_STAMP
from nbtools.evaluation.result import Evaluation
from nbtools.graph.digests import hash_items
from nbtools.graph.numbers.results import OVERLAYS
from nbtools.graph.view import View
from nbtools.parity.result import Parity
from nbtools.session.state import SessionState
from nbtools.session.step import Step


@dataclass(frozen=True)
class ParityChapter:
    """The parity section of a report."""

    parity: Parity | None
    obstacle: str = ""
    """Why there is no parity."""


@dataclass(frozen=True)
class StepChapter:
    """The section of a report on one step."""

    number: int
    step: Step


@dataclass(frozen=True)
class ChapterTitle:
    """A heading above a graph view."""

    text: str


def write_report(
    session: SessionState, file: Path, parity: bool, reference: Any, evaluation: Evaluation | None, overwrite: bool
) -> Path:
    check_destination(file)
    evaluations = [] if evaluation is None else [_validate_evaluation(evaluation, session).remove_data()]
    if not isinstance(parity, bool):
        raise Error(f"parity must be True or False, not a {type(parity).__name__}. The report measures it by itself.")
    if reference is not None and not parity:
        raise Error("With parity=False nothing is compared with the reference. Leave out one of the two.")
    title, origin = f"Report on {session.bundle.title}", session.bundle.origin
    with progress.task("Report"):
        subject = hash_items([session.lineage.fingerprint, origin.model_class])
        check_replaceable(file, subject, overwrite)
        checked = (
            _check_parity(session, reference) if parity else ParityChapter(None, "The report was asked to skip it.")
        )
        results = [session, checked, *evaluations, *_list_graph_chapters(session)]
        results += [ChapterTitle("The graph as it is now"), _view_with_overlays(session, parity, reference)]
        progress.report("drawing the graphs")
        document = present("document", results, title)
        progress.report("writing the file")
        write_document(document, file, subject, overwrite)
    return file


def _validate_evaluation(evaluation: object, session: SessionState) -> Evaluation:
    if not isinstance(evaluation, Evaluation):
        raise Error(f"evaluation must be what s.evaluate(data) returns, not a {type(evaluation).__name__}.")
    if evaluation.get_bundle() is not session.bundle:
        raise Error("This evaluation is of another model, or of another step of this one. Call s.evaluate again.")
    return evaluation


def check_destination(file: Path) -> None:
    """Refuse a bad path before the work starts. The suffix keeps a typo from overwriting a model."""
    with _explain_write_errors(file):
        if file.is_dir():
            raise Error(f"Cannot write {file}: it is a folder. Name a file, such as {file / 'report.html'}.")
        if file.suffix.lower() not in (".html", ".htm"):
            raise Error(f"Cannot write {file}: the page is HTML. Give a name that ends in .html.")


def check_replaceable(file: Path, subject: str, overwrite: bool) -> None:
    """Refuse to replace anything but an unedited page on the same models, whose digest is `subject`."""
    if not overwrite:
        with _explain_write_errors(file):
            HTML_STAMP.check(file.resolve() if file.is_symlink() else file, subject)


def write_document(document: str, file: Path, subject: str, overwrite: bool) -> None:
    """Write the page atomically, so that a full disk leaves an earlier one as it was."""
    check_replaceable(file, subject, overwrite)
    with _explain_write_errors(file), write_atomically(file.resolve()) as draft:
        draft.write_text(document, encoding="utf-8")
        HTML_STAMP.append(draft, subject)


def _explain_write_errors(file: Path) -> AbstractContextManager[None]:
    return explain_errors(f"Cannot write {file}", "Choose a file in a folder that you can write to.")


def _check_parity(session: SessionState, reference: Any) -> ParityChapter:
    try:
        return ParityChapter(session.parity(reference=reference))
    except Error as error:
        # Whoever names a reference wants that comparison, and must hear that it failed.
        if reference is not None:
            raise
        return ParityChapter(None, str(error))


def _list_graph_chapters(session: SessionState) -> Iterator[object]:
    history = session.history
    for number, step in enumerate(history, 1):
        progress.report(f"the diff of {step.surgery.name}")
        yield StepChapter(number, step)
        if step.diff:
            yield step.view()
    if len(history) > 1:
        yield from (ChapterTitle("All steps together"), session.diff().view())


def _view_with_overlays(session: SessionState, parity: bool, reference: Any) -> View:
    """The overlays are measured on the built-in sample, so that the file holds none of the user's inputs."""
    view = session.view()
    # With no step, the error is that against PyTorch, which `parity=False` does not load.
    names = [name for name in OVERLAYS if name != "error" or parity or session.history]
    view.compute_overlays(names, reference=reference)
    view.overlay = view.overlays.get("error" if session.bundle.lossy else "time")
    return view
