"""Fields for files: uploads from the browser, and paths on the kernel's machine, with thumbnails and players."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.data.datasets import SUFFIXES
from nbtools.render.page import printable
from nbtools.render.previews import FileKind, FilePreview, build_preview
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, element, hint, span
from nbtools.widgets.workbench.panels.fields import INPUT_LABELS
from nbtools.widgets.workbench.recorder import CodeArgument
from nbtools.widgets.workbench.results import fingerprint
from nbtools.widgets.workbench.state import WorkbenchState
from nbtools.widgets.workbench.uploads import Upload

_BUTTONS = {"image": "Upload images", "audio": "Upload audio", "array": "Upload .npy"}
# Every redraw sends the previews again, and a player is far larger than a thumbnail.
_MAX_PREVIEWS = {"image": 24, "audio": 6, "array": 1}


class FileField:
    """Takes images or recordings. The uploads come first among the inputs, and then the typed paths."""

    def __init__(self, state: WorkbenchState, name: str, kind: FileKind, label: str = "") -> None:
        self._state, self._name, self.kind = state, name, kind
        self._label = label or f"{INPUT_LABELS[kind]} on the kernel's machine, one on each line"
        self._previews: dict[tuple[str, object], FilePreview | str] = {}

    def draw(self, about: str = "") -> Element:
        uploads = self._state.uploads.list_files(self._name)
        clear = partial(self._state.uploads.remove, uploads)
        top = box(
            "row",
            draw_upload_button(self._name, self.kind),
            button("Remove all", clear, key=f"remove all {self._name}") if uploads[1:] else None,
            hint(f"Or drop them here. {about}"),
        )
        paths = self._state.field(self._name, self._label, wide=True, lines=2)
        return box("files", top, box("previews", *self.draw_cards()), paths)

    def draw_cards(self, can_remove: bool = True) -> list[Element]:
        """Draw each file with its thumbnail or its player."""
        limit, uploads = _MAX_PREVIEWS[self.kind], self._state.uploads.list_files(self._name)
        cards = [
            draw_upload(self._state, each, has_preview=index < limit, can_remove=can_remove)
            for index, each in enumerate(uploads)
            if can_remove or not each.error
        ]
        paths = self._read_paths()
        keys = [(path, fingerprint(Path(path))) for path in paths[: max(0, limit - len(uploads))]]
        previews = self._previews = {key: self._previews.get(key) or self._preview_path(key[0]) for key in keys}
        cards += [_draw_card(Path(key[0]).name, self.kind, previews[key]) for key in keys]
        rest = len(paths) - len(keys)
        return cards + [hint(f"And {rest:,} more.")] * bool(rest)

    def describe(self) -> list[object]:
        """List the files for the line that says where a result came from."""
        uploads = self._state.uploads.list_files(self._name)
        return [*(each.name for each in uploads if not each.error), *map(Path, self._read_paths())]

    def read(self) -> list[CodeArgument | str]:
        """Return the files as arguments of a recorded call."""
        paths = self._read_paths()
        return [*self._state.uploads.read_files(self._name, bool(paths)), *paths]

    def _read_paths(self) -> list[str]:
        return [line.strip() for line in self._state.text(self._name).split("\n") if line.strip()]

    def _preview_path(self, path: str) -> FilePreview | str:
        try:
            return build_preview(as_path(path, "file"), self.kind)
        except Error as error:
            return str(error)


def draw_upload_button(field: str, kind: FileKind, label: str = "") -> Element:
    """Draw the browser's file chooser as a button. `dom/uploads.js` sends what is chosen to `field`."""
    accepted = ".npy" if kind == "array" else ",".join([f"{kind}/*", *SUFFIXES[kind]])
    chooser = element(
        "input",
        "",
        type="file",
        accept=accepted,
        multiple=None if kind == "array" else "",
        data_field=field,
        data_kind=kind,
        aria_label=label or None,
    )
    return element("label", "button upload", _BUTTONS[kind], chooser)


def draw_upload(state: WorkbenchState, upload: Upload, has_preview: bool = True, can_remove: bool = True) -> Element:
    """Draw an upload: its progress, its preview, or why it was refused."""
    remove = partial(state.uploads.remove, [upload])
    # In tenths, so that not every chunk makes the previews be sent again.
    progress = element("progress", "", value=10 * upload.received // max(1, upload.size), max=10)
    more: list[Child] = [
        None if upload.error or upload.preview else progress,
        button("Remove", remove, "small", key=f"remove {upload.key}", aria_label=f"Remove {upload.name}")
        if can_remove
        else None,
    ]
    preview = upload.preview or FilePreview(f"Uploading {upload.size / 1e6:,.1f} MB")
    shown = preview if has_preview else FilePreview(preview.caption)
    return _draw_card(upload.name, upload.kind, f"Left out. {upload.error}" if upload.error else shown, *more)


def _draw_card(name: str, kind: FileKind, preview: FilePreview | str, *more: Child) -> Element:
    """Draw a file's name with its preview, or with the text of an error."""
    name = printable(name)
    if isinstance(preview, str):
        return box("file", span("", printable(preview)), *more, data_kind=kind, data_failed=True)
    media = None
    if preview.url and kind == "image":
        media = element("img", "", src=preview.url, alt=name)
    elif preview.url:
        media = element("audio", "", src=preview.url, controls="", aria_label=name)
    return box("file", media, box("name", name, title=name), hint(preview.caption), *more, data_kind=kind)
