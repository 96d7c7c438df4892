"""The fields that several panels have, and how what is typed in them becomes an argument."""

from __future__ import annotations

import re

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import as_path
from nbtools.session.session import Session
from nbtools.widgets.workbench.elements import Element
from nbtools.widgets.workbench.script import Named, spelled
from nbtools.widgets.workbench.state import WorkbenchState

INPUTS = {"text": "Prompts", "audio": "Paths of audio files", "image": "Paths of images"}
_SPEAKER = "speaker_embeddings"


def inputs_field(desk: WorkbenchState, session: Session, name: str) -> Element | None:
    if not (kind := session.task.input_kind):
        return None
    empty = "With none, built-in samples are used."
    return desk.field(name, f"{INPUTS[kind]}, one on each line", wide=True, lines=2, placeholder=empty)


def inputs_of(desk: WorkbenchState, session: Session, name: str) -> list[str]:
    """Spaces round a prompt change its tokens, so they stay. Round a path they are a slip."""
    kind = session.task.input_kind
    lines = [line for line in desk.typed.get(name, "").split("\n") if kind and line.strip()]
    return lines if kind == "text" else [line.strip() for line in lines]


def reference_field(desk: WorkbenchState, session: Session) -> Element:
    kind = "a hub id or a folder" if session.task.input_kind else "an .onnx file"
    return desk.field("reference", "Reference (optional)", wide=True, placeholder=kind)


def reference_of(desk: WorkbenchState) -> dict[str, str]:
    return {"reference": desk.text("reference")} if desk.text("reference") else {}


def speaker_field(desk: WorkbenchState, session: Session) -> Element | None:
    if not session.task.speaker_embedding_size:
        return None
    return desk.field("speaker", "Speaker: an x-vector's .npy file", placeholder="a random voice")


def speaker_of(desk: WorkbenchState, session: Session) -> dict[str, Named]:
    if not (width := session.task.speaker_embedding_size):
        return {}
    desk.script.needs("import numpy as np")
    if not desk.text("speaker"):
        voice = np.random.default_rng(0).normal(size=width)
        return {_SPEAKER: Named(f"np.random.default_rng(0).normal(size={width})", voice)}
    file = str(as_path(desk.text("speaker"), "file"))
    with explain_errors(f"The speaker cannot be read from {file}", f"Write its {width} numbers there with np.save."):
        return {_SPEAKER: Named(spelled("np.load", file), np.load(file))}


def whole_number(text: str, label: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise Error(f"{label} has to be a whole number of 0 or more, in digits alone, not {text!r:.40}.")
    return int(text)
