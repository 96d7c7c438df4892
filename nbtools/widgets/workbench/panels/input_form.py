"""The fields for a model's inputs. Its task says which they are: texts, files or tensors."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import as_path
from nbtools.base.python_source import format_call, parse_literal
from nbtools.data.chats import MEDIA_KEYWORDS
from nbtools.render.page import printable
from nbtools.session.session import Session
from nbtools.tasks.accepted_inputs import LABELS, AcceptedInputs, MediaKind, TensorInput
from nbtools.widgets.workbench.dom.elements import Child, Element, box, hint
from nbtools.widgets.workbench.panels.fields import read_inputs, read_path
from nbtools.widgets.workbench.panels.files import FileField, draw_upload, draw_upload_button
from nbtools.widgets.workbench.recorder import CodeArgument, unwrap_argument
from nbtools.widgets.workbench.state import WorkbenchState

_MAIN, _MEDIA, _SECOND, _SPEAKER = "prompts", "media", "second_text", "speaker"
_TENSOR = "tensor "
_DEFAULT_PROMPT = "The capital of France is"


class InputForm:
    """Draws the fields, and reads them as the arguments of `generate`, `predict` or `parity`."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._file_fields: dict[str, FileField] = {}
        # Whatever they hold was meant for the previous model.
        for name in [name for name in state.fields if name in (_MAIN, _MEDIA, _SECOND) or name.startswith(_TENSOR)]:
            del state.fields[name]
        state.uploads.clear()

    @property
    def accepted(self) -> AcceptedInputs:
        """What the model takes now. A step such as `extract` or `rename` changes that."""
        return self._session.task.describe_accepted_inputs(self._session.bundle)

    def draw(self) -> list[Child]:
        state, accepted, task = self._state, self.accepted, self._session.task
        samples = "With none, built-in samples are compared." if task.can_generate else "With none, samples are used."
        fields: list[Child] = []
        if accepted.kind == "text":
            state.fields.setdefault(_MAIN, _DEFAULT_PROMPT if task.can_generate else "")
            label = f"{accepted.label}, one on each line"
            fields.append(state.field(_MAIN, label, wide=True, lines=2, placeholder=samples))
        elif accepted.kind:
            fields.append(self._get_file_field(_MAIN, accepted.kind).draw(samples))
        elif accepted.tensors:
            fields.append(hint("This model takes tensors. Write each as a list, or give it a .npy file."))
            empty = "optional" if task.has_pytorch_model else "dummy values"
            fields += [self._draw_tensor(each, empty) for each in accepted.tensors]
        if second := accepted.second_text:
            label = second.label + ", one on each line" * second.is_per_line + " (optional)" * (not second.is_required)
            fields.append(state.field(_SECOND, label, wide=True, lines=2))
        if accepted.media_kind:
            fields.append(self._get_file_field(_MEDIA, accepted.media_kind).draw("Each prompt is asked about all."))
        if task.speaker_embedding_size:
            fields.append(self._draw_array_field(_SPEAKER, "Speaker: an x-vector's .npy file", "a random voice"))
        return fields

    def describe(self) -> dict[str, object]:
        """Return what is filled in, by label, for the line that says where a result came from."""
        accepted, described = self.accepted, dict[str, object]()
        if accepted.kind == "text":
            described[accepted.label] = read_inputs(self._state, self._session, _MAIN)
        elif accepted.kind:
            described[accepted.label] = self._get_file_field(_MAIN, accepted.kind).describe()
        described |= {each.name: self._describe_array(_TENSOR + each.name) for each in accepted.tensors}
        if not any(described.values()):
            described = {"Input": "built-in samples" if self._session.task.has_pytorch_model else "dummy inputs"}
        if accepted.second_text:
            described[accepted.second_text.label] = self._read_second_text()
        if accepted.media_kind:
            described[LABELS[accepted.media_kind]] = self._get_file_field(_MEDIA, accepted.media_kind).describe()
        if self._session.task.speaker_embedding_size:
            described["Speaker"] = self._describe_array(_SPEAKER) or "a random voice"
        return described

    def read(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the main inputs as a list, and the keywords. Tensors are keywords, and come with an empty list."""
        accepted, keywords = self.accepted, dict[str, Any]()
        inputs: list[Any] = []
        if accepted.kind == "text":
            inputs = read_inputs(self._state, self._session, _MAIN)
        elif accepted.kind:
            inputs = self._get_file_field(_MAIN, accepted.kind).read()
        for tensor in accepted.tensors:
            if (value := self._read_tensor(tensor)) is not None:
                keywords[tensor.name] = value
        if second := accepted.second_text:
            if text := self._read_second_text():
                if not inputs:
                    raise Error(f"{second.label!r} goes with {accepted.label.lower()}. Give some of those too.")
                keywords[second.keyword] = text
            elif inputs and second.is_required:
                raise Error(f"This model also needs a text. Fill in {second.label!r} too.")
        if accepted.media_kind and (files := self._get_file_field(_MEDIA, accepted.media_kind).read()):
            if not inputs:
                raise Error(f"The {accepted.media_kind} needs a question. Fill in {accepted.label!r} too.")
            keywords[MEDIA_KEYWORDS[accepted.media_kind]] = [files] * len(inputs) if inputs[1:] else files
        if width := self._session.task.speaker_embedding_size:
            keywords["speaker_embeddings"] = self._read_speaker(width)
        return inputs, keywords

    def _get_file_field(self, name: str, kind: MediaKind) -> FileField:
        if name not in self._file_fields:
            self._file_fields[name] = FileField(self._state, name, kind)
        return self._file_fields[name]

    def _read_second_text(self) -> str | list[str]:
        second, text = self.accepted.second_text, self._state.text(_SECOND)
        return [line for line in text.split("\n") if line.strip()] if second and second.is_per_line else text

    def _draw_tensor(self, tensor: TensorInput, empty: str) -> Element:
        placeholder = empty if tensor.is_optional else "such as [[1, 2, 3]], or the path of a .npy file"
        return self._draw_array_field(_TENSOR + tensor.name, printable(f"{tensor.name}: {tensor.type}"), placeholder)

    def _draw_array_field(self, name: str, label: str, placeholder: str) -> Element:
        """Draw a text field with an upload button. An uploaded file takes the place of the text."""
        uploads = self._state.uploads.list_files(name)
        is_replaced = any(not each.error for each in uploads)
        entry = hint(label) if is_replaced else self._state.field(name, label, wide=True, placeholder=placeholder)
        upload = draw_upload_button(name, "array", f"Upload .npy for {label.partition(':')[0]}")
        return box("files tensor", entry, upload, *(draw_upload(self._state, each) for each in uploads))

    def _describe_array(self, name: str) -> object:
        uploads = [each.name for each in self._state.uploads.list_files(name) if not each.error]
        return uploads or (read_path(self._state, name) if self._is_path(name) else self._state.text(name))

    def _is_path(self, name: str) -> bool:
        return name == _SPEAKER or self._state.text(name).lower().endswith(".npy")

    def _load_array(self, name: str, what: str) -> CodeArgument | None:
        """Load the field's upload or the file that it names, if there is either."""
        text = self._state.text(name)
        files = self._state.uploads.read_files(name, bool(text))
        if not files and not (text and self._is_path(name)):
            return None
        file = files[0] if files else str(as_path(text, "file"))
        self._state.recorder.add_import("import numpy as np")
        with explain_errors(f"{what} cannot be read from {Path(unwrap_argument(file)).name}", "Write it with np.save."):
            return CodeArgument(format_call("np.load", file), np.load(unwrap_argument(file)))

    def _read_tensor(self, tensor: TensorInput) -> Any:
        """Read a file or a Python literal. Nothing is run as code."""
        name = _TENSOR + tensor.name
        if loaded := self._load_array(name, tensor.name):
            return loaded
        if not (text := self._state.text(name)):
            return None
        if (value := parse_literal(text)) == text:
            raise Error(f"{tensor.name} cannot be read. Write a list such as [[1, 2, 3]], or the path of a .npy file.")
        if re.search(r"\b(inf|nan)\b", repr(value)):
            self._state.recorder.add_import("from math import inf, nan")
        return value

    def _read_speaker(self, width: int) -> CodeArgument:
        """Read the speaker embedding from its file, or else draw one with a fixed seed."""
        self._state.recorder.add_import("import numpy as np")
        random = np.random.default_rng(0).normal(size=width)
        code = f"np.random.default_rng(0).normal(size={width})"
        return self._load_array(_SPEAKER, "The speaker") or CodeArgument(code, random)
