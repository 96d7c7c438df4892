"""Input fields that several panels share, and the functions that turn their text into arguments."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import as_path
from nbtools.base.python_source import format_call
from nbtools.data.chats import MEDIA_KEYWORDS
from nbtools.session.session import Session
from nbtools.widgets.workbench.dom.elements import Element
from nbtools.widgets.workbench.recorder import CodeArgument
from nbtools.widgets.workbench.state import WorkbenchState

INPUT_LABELS = {"text": "Prompts", "audio": "Paths of audio files", "image": "Paths of images"}
_SPEAKER = "speaker_embeddings"


def inputs_field(state: WorkbenchState, session: Session, name: str) -> Element | None:
    """Build the text area for prompts or paths, or return `None` if the model takes only tensors."""
    if not (kind := session.task.input_kind):
        return None
    empty = "With none, built-in samples are used."
    return state.field(name, f"{INPUT_LABELS[kind]}, one on each line", wide=True, lines=2, placeholder=empty)


def read_inputs(state: WorkbenchState, session: Session, name: str) -> list[str]:
    """Return the field's non-empty lines. Paths are stripped, but prompts are not: spaces change their tokens."""
    kind = session.task.input_kind
    lines = [line for line in state.fields.get(name, "").split("\n") if kind and line.strip()]
    return lines if kind == "text" else [line.strip() for line in lines]


def media_field(state: WorkbenchState, session: Session) -> Element | None:
    """Build the text area for the files that go with each prompt, or return `None` if a prompt is only text."""
    if not (kind := session.task.media_kind):
        return None
    label = f"{INPUT_LABELS[kind]}, one on each line"
    return state.field("media", label, wide=True, lines=2, placeholder="Each prompt is asked about all of them.")


def read_media(state: WorkbenchState, session: Session, prompts: Sequence[str]) -> dict[str, list[Any]]:
    """Return the paths in the media field as keyword arguments, with all of them for each of `prompts`."""
    paths = [line.strip() for line in state.text("media").split("\n") if line.strip()]
    if not (paths and (kind := session.task.media_kind)):
        return {}
    if not prompts:
        raise Error(f"The {kind} needs a question. Fill in {INPUT_LABELS['text']!r} too.")
    return {MEDIA_KEYWORDS[kind]: [paths] * len(prompts) if prompts[1:] else paths}


def reference_field(state: WorkbenchState, session: Session, name: str = "reference") -> Element:
    """Build the field that names another model to compare with. Each tab has its own, under its own `name`."""
    kind = "a hub id or a folder" if session.task.input_kind else "an .onnx file or a hub id"
    return state.field(name, "Reference (optional)", wide=True, placeholder=kind)


def read_reference(state: WorkbenchState, name: str = "reference") -> dict[str, str]:
    """Return `reference=` as keyword arguments, which are empty if the field is."""
    return {"reference": state.text(name)} if state.text(name) else {}


def read_path(state: WorkbenchState, name: str) -> Path | None:
    """Return a field's text as one of a result's inputs, which then turns old if that file is written to."""
    return Path(text) if (text := state.text(name)) else None


def speaker_field(state: WorkbenchState, session: Session) -> Element | None:
    """Build the field for a speaker embedding's file, or return `None` if the model takes none."""
    if not session.task.speaker_embedding_size:
        return None
    return state.field("speaker", "Speaker: an x-vector's .npy file", placeholder="a random voice")


def read_speaker(state: WorkbenchState, session: Session) -> dict[str, CodeArgument]:
    """Return the speaker embedding as keyword arguments: from the given file, or else random with a fixed seed."""
    if not (width := session.task.speaker_embedding_size):
        return {}
    state.recorder.add_import("import numpy as np")
    if not state.text("speaker"):
        voice = np.random.default_rng(0).normal(size=width)
        return {_SPEAKER: CodeArgument(f"np.random.default_rng(0).normal(size={width})", voice)}
    file = str(as_path(state.text("speaker"), "file"))
    with explain_errors(f"The speaker cannot be read from {file}", f"Write its {width} numbers there with np.save."):
        return {_SPEAKER: CodeArgument(format_call("np.load", file), np.load(file))}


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
