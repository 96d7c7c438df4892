"""Receive files from the browser, since the kernel may be on another machine.

A websocket message is limited to 10 MB, so `dom/uploads.js` sends a file in chunks, and waits for an answer to each.
The files lie in a private temporary folder for as long as the widget is open, so that its Python can be run again.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import psutil

from nbtools.base.errors import Error, explain_errors
from nbtools.render.previews import FileKind, FilePreview, build_preview
from nbtools.widgets.workbench.recorder import CodeArgument, CodeRecorder

MAX_BYTES = 1_000_000_000

_MAX_NAME_BYTES = 120
# What some file system refuses in a name, and what a browser or a terminal would interpret.
_UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]')
_FOLDER_COMMENT = "The widget deletes this folder. To run this later, name one that holds the files you uploaded."


@dataclass(eq=False)
class Upload:
    """One file, from the moment that the browser announces it.

    Attributes:
        key: The browser's name for this transfer.
        field: The field that it was given to.
        name: Its own name, made safe, and unique among the widget's files.
        preview: Set once it has arrived whole and could be decoded.
        error: Why it was refused. It is then no input, and its file is gone.
        is_recorded: Whether the recorded Python may name it.
    """

    key: str
    field: str
    kind: FileKind
    name: str
    size: int
    received: int = 0
    preview: FilePreview | None = None
    error: str = ""
    is_recorded: bool = False


class UploadStore:
    """The files that were uploaded to one widget."""

    def __init__(self, recorder: CodeRecorder) -> None:
        self._recorder = recorder
        self._uploads: list[Upload] = []
        self._folder: TemporaryDirectory[str] | None = None

    def list_files(self, field: str) -> list[Upload]:
        """List what was given to `field`, with the files that are on their way or were refused."""
        return [each for each in self._uploads if each.field == field]

    def receive(self, message: Mapping[str, Any], buffers: Sequence[Any]) -> bool:
        """Take one message: `files` announces files, and any other brings a chunk. Return whether to go on sending."""
        if "files" in message:
            for each in message["files"]:
                self._begin(str(each["key"]), str(each["field"]), each["kind"], str(each["name"]), int(each["size"]))
            return True
        upload = next((each for each in self._uploads if each.key == message["key"]), None)
        if upload is None or upload.error or upload.preview:
            return False
        try:
            if not buffers:
                raise Error(f"The browser cannot read {upload.name}. If it is a folder, choose the files in it.")
            self._append(upload, buffers[0])
        except Error as error:
            self._refuse(upload, error)
        return not upload.error and not upload.preview

    def remove(self, uploads: Sequence[Upload]) -> None:
        """Take files off their field. One that the recorded Python may name stays on the disk."""
        for upload in uploads:
            if upload in self._uploads:
                self._uploads.remove(upload)
                if not upload.is_recorded and not upload.error:
                    self._get_path(upload).unlink(missing_ok=True)

    def clear(self) -> None:
        """Take every file off its field, as for another model."""
        self.remove(list(self._uploads))

    def close(self) -> None:
        """Delete all files. Python does the same when it exits."""
        self._uploads = []
        if self._folder is not None:
            self._folder.cleanup()
            self._folder = None

    def _get_path(self, upload: Upload) -> Path:
        assert self._folder is not None
        return Path(self._folder.name, upload.name)

    def read_files(self, field: str, has_other_input: bool) -> list[CodeArgument]:
        """Return the paths of a field's files, as arguments of a recorded call.

        Refused files are left out, unless nothing would be left: the call would then run on samples in their place.
        """
        uploads = self.list_files(field)
        if uploads and all(each.error for each in uploads) and not has_other_input:
            raise Error(f"{uploads[0].error} Upload another file, or remove this one.")
        return [self._to_argument(each) for each in uploads if not each.error]

    def _to_argument(self, upload: Upload) -> CodeArgument:
        if upload.preview is None:
            raise Error(f"{upload.name} is still being uploaded. Wait for it, or remove it.")
        upload.is_recorded = True
        path = self._get_path(upload)
        self._recorder.add_import("from pathlib import Path")
        self._recorder.add_definition(f"# {_FOLDER_COMMENT}\nuploads = Path({str(path.parent)!r})")
        return CodeArgument(f"uploads / {upload.name!r}", path)

    def _begin(self, key: str, field: str, kind: FileKind, name: str, size: int) -> None:
        if kind == "array":
            self.remove(self.list_files(field))
        upload = Upload(key, field, kind, _make_safe(name), size)
        try:
            if size > MAX_BYTES:
                raise Error(f"{upload.name} is over {MAX_BYTES / 1e9:g} GB. Copy it to the kernel, and type its path.")
            with explain_errors(f"{upload.name} cannot be stored", "Check the kernel's temporary folder."):
                self._create_file(upload)
        except Error as error:
            upload.error = str(error)
        self._uploads.append(upload)

    def _create_file(self, upload: Upload) -> None:
        """Create the empty file, and number its name if another file has that."""
        self._folder = self._folder or _create_folder()
        stem, suffix = os.path.splitext(upload.name)  # noqa: PTH122
        for number in count(2):
            if not self._get_path(upload).exists():
                break
            upload.name = f"{stem} ({number}){suffix}"
        self._get_path(upload).touch()

    def _append(self, upload: Upload, chunk: Any) -> None:
        path = self._get_path(upload)
        with explain_errors(f"{upload.name} cannot be stored", "Free some disk space."), path.open("ab") as file:
            upload.received += file.write(chunk)
        if upload.received >= upload.size:
            upload.preview = build_preview(path, upload.kind)

    def _refuse(self, upload: Upload, error: Error) -> None:
        upload.error = str(error)
        self._get_path(upload).unlink(missing_ok=True)


def _make_safe(name: str) -> str:
    """Make a name that stays inside the folder on any system. A long one keeps its suffix."""
    safe = _UNSAFE.sub("_", name).strip(" .") or "file"
    stem, suffix = os.path.splitext(safe)  # noqa: PTH122
    return stem.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") + suffix[:12]


def _create_folder() -> TemporaryDirectory[str]:
    """Create a folder that names this process, and delete those of this machine's kernels that were killed."""
    prefix = f"nbtools-uploads-{socket.gethostname()}-"
    for folder in Path(gettempdir()).glob(f"{prefix}*"):
        owner = re.fullmatch(r"(\d{1,9})-\w{8}", folder.name.removeprefix(prefix))
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(folder, ignore_errors=True)
    return TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", ignore_cleanup_errors=True)
