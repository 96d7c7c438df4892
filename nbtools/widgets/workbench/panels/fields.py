"""Input fields that several panels share, and the functions that turn their text into arguments."""

from __future__ import annotations

import math
import re
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.session.session import Session
from nbtools.widgets.workbench.dom.elements import Element
from nbtools.widgets.workbench.state import WorkbenchState

INPUT_LABELS = {"text": "Prompts", "audio": "Paths of audio files", "image": "Paths of images"}


def inputs_field(state: WorkbenchState, session: Session, name: str) -> Element | None:
    """Build the text area for prompts or paths, or return `None` if the model takes only tensors."""
    if not (kind := session.task.describe_accepted_inputs(session.bundle).kind):
        return None
    empty = "With none, built-in samples are used."
    return state.field(name, f"{INPUT_LABELS[kind]}, one on each line", wide=True, lines=2, placeholder=empty)


def read_inputs(state: WorkbenchState, session: Session, name: str) -> list[str]:
    """Return the field's non-empty lines. Paths are stripped, but prompts are not: spaces change their tokens."""
    kind = session.task.describe_accepted_inputs(session.bundle).kind
    lines = [line for line in state.fields.get(name, "").split("\n") if kind and line.strip()]
    return lines if kind == "text" else [line.strip() for line in lines]


def reference_field(state: WorkbenchState, session: Session, name: str = "reference") -> Element:
    """Build the field that names another model to compare with. Each tab has its own, under its own `name`."""
    kind = "a hub id or a folder" if session.task.has_pytorch_model else "an .onnx file or a hub id"
    return state.field(name, "Reference (optional)", wide=True, placeholder=kind)


def read_reference(state: WorkbenchState, name: str = "reference") -> dict[str, str]:
    """Return `reference=` as keyword arguments, which are empty if the field is."""
    return {"reference": state.text(name)} if state.text(name) else {}


def read_path(state: WorkbenchState, name: str) -> Path | None:
    """Return a field's text as one of a result's inputs, which then turns old if that file is written to."""
    return Path(text) if (text := state.text(name)) else None


def parse_count(text: str, label: str) -> int:
    """Parse a non-negative integer. `label` names the field in the error."""
    if not re.fullmatch(r"\d{1,18}", text):
        raise Error(f"{label} has to be a whole number of 0 or more, in digits alone, not {text!r:.40}.")
    return int(text)


def parse_number(text: str, label: str, example: str) -> float:
    """Parse a finite number. `label` names the field in the error."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise Error(f"{label} has to be a number, such as {example}, not {text!r:.40}.")
    return number
