"""The file that says what a saved folder holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from nbtools.base.errors import Error
from nbtools.bundle.bundle import ExportRecord, Origin, TextFacts
from nbtools.bundle.documents import read_document
from nbtools.bundle.forward import ForwardFacts
from nbtools.bundle.recipe import RECIPE
from nbtools.bundle.roles import Port
from nbtools.bundle.search import Search

FORMAT = 1
MANIFEST = "nbtools.json"


@dataclass(frozen=True)
class SavedPart:
    file: str
    ports: dict[str, Port]


@dataclass(frozen=True)
class Manifest:
    parts: dict[str, SavedPart]
    data: tuple[str, ...]
    assets: tuple[str, ...]
    origin: Origin
    text: TextFacts | None
    record: ExportRecord
    lossy: bool
    forward: ForwardFacts | None = None
    search: Search | None = None
    inner: dict[str, SavedPart] = field(default_factory=dict)

    @property
    def files(self) -> set[str]:
        """All that the save wrote, apart from the manifest itself."""
        graphs = (*self.parts.values(), *self.inner.values())
        return {*(part.file for part in graphs), *self.data, *self.assets, RECIPE}


def read_manifest(folder: Path) -> Manifest:
    manifest = read_document(folder / MANIFEST, Manifest, FORMAT)
    # A later save removes the files named here, so none may lie elsewhere. Windows reads paths the more widely.
    for name in manifest.files:
        if not name or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise Error(f"{folder / MANIFEST} names {name!r}, which is outside its folder. Save the model again.")
    if manifest.search and not (manifest.inner and manifest.text and len(manifest.parts) == 1):
        raise Error(f"{folder / MANIFEST} has a search, and lacks the graphs that go with one. Save the model again.")
    return manifest
