"""The manifest, which lists what a saved folder holds. Its fields, and those of its specs, are the saved format."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.paths import hash_file
from nbtools.bundle.bundle import MODEL, ExportRecord, Origin
from nbtools.bundle.documents import read_document
from nbtools.bundle.in_graph_search import InGraphSearch
from nbtools.bundle.recipe import MANIFEST, RECIPE
from nbtools.bundle.roles import Port
from nbtools.bundle.specs import ForwardSpec, TextSpec
from nbtools.bundle.state import CacheSpec
from nbtools.graph.io.limits import check_formula

FORMAT = 1
COPY_AGAIN = "Copy the whole folder again, or save the model to a new one."

_BLOCK = 1 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class SavedPart:
    """One graph of a saved folder: its file, and the roles of its inputs and outputs."""

    file: str
    ports: dict[str, Port]


@dataclass(frozen=True)
class FailedParity:
    """A parity check that failed, which the folder keeps so that whoever loads it is warned."""

    finding: str
    verdict: str
    """It quotes no token of an input that the user gave."""
    state: str
    """The digest of the graphs that it holds for."""
    inherited: bool = False
    """Whether it was found before later steps, and no parity since has shown them to mend it."""
    default_inputs: bool = False
    given_reference: bool = False

    def __str__(self) -> str:
        subject = "an earlier state of this model" if self.inherited else "this model"
        against = ", against a reference that was passed in" if self.given_reference else ""
        return f"Parity failed on {subject}{against} ({self.finding}). {self.verdict}"


@dataclass(frozen=True)
class SavedTarget:
    """The program that a folder was saved for."""

    name: str = "onnxruntime"
    edits: tuple[str, ...] = ()
    """What was changed for it, in words."""
    files: tuple[str, ...] = ()
    """The files that only this program reads."""


@dataclass(frozen=True)
class SavedPrecision:
    """One of the precisions that a folder holds side by side, with what the model card says of it."""

    graphs: tuple[str, ...]
    data: tuple[str, ...]
    steps: tuple[str, ...]
    parity: str | None
    lowest_runtime: str


@dataclass(frozen=True)
class Manifest:
    """The content of `nbtools.json`. docs/formats.md describes each key."""

    parts: dict[str, SavedPart]
    data: tuple[str, ...]
    assets: tuple[str, ...]
    origin: Origin
    text: TextSpec | None
    record: ExportRecord
    lossy: bool
    forward: ForwardSpec | None = None
    search: InGraphSearch | None = None
    inner: dict[str, SavedPart] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each data file. Any bytes make valid weights, so nothing else would show that one is damaged."""
    fingerprint: str | None = None
    """Of the model as it was exported or first opened. The first release recorded neither this nor `digests`."""
    digests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each other file as it was saved, which shows an edit."""
    edits: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that had been edited by hand when a session loaded it."""
    retained: tuple[str, ...] = ()
    """Data files of earlier saves that stayed because another graph read them."""
    failures: tuple[FailedParity, ...] = ()
    cache: CacheSpec | None = None
    """The decoder's state; for a single file, that of the graphs inside. `migration.py` infers it if it is missing."""
    target: SavedTarget = SavedTarget()
    card: str | None = None
    lowest_runtime: str | None = None
    parity: str | None = None
    """The last measured parity, in words."""
    precisions: dict[str, SavedPrecision] = field(default_factory=dict)
    """All that the folder holds, oldest first. The rest of the manifest describes the one that was saved last."""

    @property
    def files(self) -> set[str]:
        """The names of all files that the save wrote, except the manifest itself."""
        return {*self.model_files, *self.target.files, *filter(None, [self.card])}

    @property
    def model_files(self) -> set[str]:
        """Those that `nb.load` reads."""
        graphs = (*self.parts.values(), *self.inner.values())
        return {*(part.file for part in graphs), *self.data, *self.assets, RECIPE}

    @property
    def owned_files(self) -> set[str]:
        """`files`, and those of the other precisions, which the save left in place."""
        return self.files | list_precision_files(self.precisions.values())


def list_precision_files(precisions: Iterable[SavedPrecision]) -> set[str]:
    return {name for each in precisions for name in (*each.graphs, *each.data)}


def read_manifest(folder: Path) -> Manifest:
    """Read and validate the manifest of `folder`."""
    file = folder / MANIFEST
    manifest = read_document(file, Manifest, FORMAT)
    if fault := _find_fault(manifest):
        raise Error(f"{file} {fault}. {COPY_AGAIN}")
    if manifest.forward and manifest.forward.fixed:
        for size in (size for shape in manifest.forward.fixed.outputs.values() for size in shape):
            check_formula(size, str(file))
    return manifest


def find_manifest(folder: Path) -> Manifest | None:
    """Read the manifest of `folder`, or return `None` if it has none that can be read."""
    try:
        return read_manifest(folder)
    except Error:
        return None


def is_edited(folder: Path, name: str, saved: Manifest) -> bool:
    """Whether the file differs from what `saved` records of it, if it records anything."""
    if name in saved.checksums:
        return checksum_file(folder / name) != saved.checksums[name]
    return name in saved.digests and hash_saved_file(folder / name) != saved.digests[name]


def checksum_file(file: Path) -> int:
    """Compute a file's CRC-32."""
    checksum = 0
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, _BLOCK), b""):
            progress.report(f"checking {file.name}")
            checksum = zlib.crc32(block, checksum)
    return checksum


def hash_saved_file(file: Path) -> str:
    """Compute a file's SHA-256, as `Manifest.digests` records it."""
    return hash_manifest(file.read_bytes()) if file.name == MANIFEST else hash_file(file)


def hash_manifest(content: bytes) -> str:
    """Hash the manifest without its digests, since it holds its own."""
    return hash_file(json.dumps(json.loads(content) | {"digests": None}, sort_keys=True).encode())


def _find_fault(manifest: Manifest) -> str | None:
    """Describe what makes the manifest unsafe or inconsistent, if anything does."""
    # A later save removes the files named here, so none may lie elsewhere.
    if unsafe := sorted(name for name in (*manifest.owned_files, *manifest.retained) if not _is_safe_path(name)):
        return f"names {unsafe[0]!r}, which is outside its folder, or no file of a save"
    if not manifest.parts:
        return "lists no graph"
    if manifest.search and not (manifest.inner and manifest.text and list(manifest.parts) == [MODEL]):
        return "has a search, and lacks the graphs that go with one"
    audio = manifest.forward and manifest.forward.audio
    # Parity opens these, and transformers would take a path as readily as a name.
    if wrong := [name for name in (manifest.origin.hub_id, audio and audio.vocoder_id) if _is_invalid_hub_id(name)]:
        return f"gives {wrong[0]!r} as the model's hub id, which it is not"
    return None


def _is_safe_path(name: str) -> bool:
    """Whether `name` is a normalized relative path inside the folder, also by the laxer rules of Windows."""
    path = PureWindowsPath(name)
    is_below = bool(path.parts) and not path.anchor and not any(part.startswith(".") for part in path.parts)
    return is_below and name == str(PurePosixPath(name)) != MANIFEST and name.isprintable()


def _is_invalid_hub_id(name: object) -> bool:
    return isinstance(name, str) and not _HUB_ID.fullmatch(name)
