"""The fields in which the input of a run is typed, and how they become the arguments of `s.inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import as_path
from nbtools.base.python_source import parse_keywords, parse_literal
from nbtools.data.chats import MEDIA_KEYWORDS
from nbtools.graph.view.hosts import FormField
from nbtools.tasks.task import Task

_LABELS = {"text": "Prompt", "audio": "Audio file", "image": "Image file"}
_NEW_TOKENS = 8


def list_run_fields(task: Task) -> list[FormField]:
    """List the fields that this kind of model needs."""
    if not _takes_raw_inputs(task) or task.input_kind is None:
        return [FormField("inputs", "Inputs", placeholder="x=[[1, 2]] or an .npz file; empty for dummy inputs")]
    fields = [FormField("inputs", _LABELS[task.input_kind], placeholder="Empty for a built-in sample")]
    if task.media_kind:
        fields.append(FormField("media", _LABELS[task.media_kind]))
    if task.generates_text:
        fields.append(FormField("max_new_tokens", "New tokens", str(_NEW_TOKENS)))
    return fields


def read_run_fields(task: Task, texts: Mapping[str, str]) -> tuple[Any, dict[str, Any]]:
    """Read the fields as the inputs and the keywords of a run. A prompt keeps its spaces, which change its tokens."""
    text, media, count = (texts.get(name, "").strip() for name in ("inputs", "media", "max_new_tokens"))
    keywords: dict[str, Any] = {}
    if count:
        if not count.isdecimal() or len(count) > 9:
            raise Error(f"New tokens has to be a whole number, in digits alone, not {count!r:.40}.")
        keywords["max_new_tokens"] = int(count)
    if media and task.media_kind:
        keywords[MEDIA_KEYWORDS[task.media_kind]] = [media]
    if not text:
        return None, keywords
    if not _takes_raw_inputs(task):
        return _read_arrays(text), keywords
    return texts["inputs"] if task.input_kind == "text" else text, keywords


def _takes_raw_inputs(task: Task) -> bool:
    """Without its tokenizer or processor, a model takes only tensors."""
    return task.describe_accepted_inputs(task.start).kind is not None


def _read_arrays(text: str) -> dict[str, Any]:
    """Read `x=[1, 2]`, a dict for names that are no identifiers, or a file. Nothing is run as code."""
    if text.endswith(".npz"):
        with explain_errors(f"Cannot read {text}", "Write it with np.savez."), np.load(as_path(text, "file")) as arrays:
            return dict(arrays)
    if isinstance(named := parse_literal(text), dict):
        return named
    return parse_keywords("The input", text, "x=[[1, 2]], or {'x.1': [[1, 2]]} for any name, or an .npz file")
