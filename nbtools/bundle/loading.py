"""A saved folder as a bundle and its recipe. Damage is named here, and not met later by whatever reads the file."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.bundle.assets import read_asset
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.manifest import COPY_AGAIN, MANIFEST, Manifest, SavedPart, read_manifest
from nbtools.bundle.recipe import RECIPE, Recipe
from nbtools.bundle.roles import Port
from nbtools.bundle.skeletons import read_skeleton
from nbtools.bundle.transaction import is_unfinished, locked, saved_file
from nbtools.graph.external import DataFiles, lies_within
from nbtools.graph.files import read_model
from nbtools.graph.sharing import share_storage

_BY_ITSELF = "If a graph was replaced on purpose, load it by its own path."
_BLOCK = 1 << 20


def load_bundle(folder: Path) -> tuple[Bundle, Recipe]:
    with (
        progress.task("Loading"),
        explained(f"Cannot read {folder}", "Check its permissions."),
        locked(folder, exclusive=False),
    ):
        saved = _checked_manifest(folder)
        assets = {name: read_asset(saved_file(folder, name)) for name in saved.assets}
        recipe, parts = Recipe.load(saved_file(folder, RECIPE)), _read_graphs(folder, saved)
        ports = _checked_ports(saved.parts, parts, folder)
        bundle = Bundle(parts, ports, saved.origin, saved.text, saved.record, assets, saved.lossy, saved.forward)
        return _with_inner(bundle, saved, folder), recipe


def _checked_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        if is_unfinished(folder):
            raise Error(f"The first save to {folder} was cut short. Save the model there again.")
        found = sorted(
            str(file.relative_to(folder)) for glob in ("*.onnx", "onnx/*.onnx") for file in folder.glob(glob)
        )
        advice = f"Load one of its files instead: {', '.join(found)}." if found else "For a checkpoint, use nb.export."
        raise Error(f"{folder} was not saved by nbtools: it has no {MANIFEST}. {advice}")
    saved = read_manifest(folder)
    # A graph that was saved again by another tool may need none of our data, and says so itself if it does.
    needed = sorted(saved.files - set(saved.data))
    if missing := [name for name in needed if not saved_file(folder, name).is_file()]:
        raise Error(f"{folder} lacks {', '.join(missing)}. {COPY_AGAIN}")
    # The next save would carry a copy of whatever such a link leads to.
    if links := [name for name in saved.assets if not lies_within(name, folder, folder / MANIFEST)]:
        raise Error(f"{folder / links[0]} is a link to a file outside its folder. Put a copy in its place.")
    return saved


def _read_graphs(folder: Path, saved: Manifest) -> dict[str, ir.Model]:
    data = DataFiles()
    parts = {name: read_model(saved_file(folder, part.file), folder, data) for name, part in saved.parts.items()}
    for name, checksum in saved.checksums.items():
        if folder / name in data.bytes_read and _checksum(folder / name) != checksum:
            raise Error(f"{folder / name} is damaged: it differs from what was saved. {COPY_AGAIN} {_BY_ITSELF}")
    # A single file holds a copy for each subgraph that was asked to have its own.
    share_storage(parts.values())
    return parts


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, _BLOCK), b""):
            progress.report(f"checking {file.name}")
            checksum = zlib.crc32(block, checksum)
    return checksum


def _with_inner(bundle: Bundle, saved: Manifest, folder: Path) -> Bundle:
    if saved.search is None:
        return bundle
    parts = {name: read_skeleton(saved_file(folder, part.file), bundle[MODEL]) for name, part in saved.inner.items()}
    inner = replace(bundle, parts=parts, ports=_checked_ports(saved.inner, parts, folder))
    return replace(bundle, search=saved.search, inner=inner)


def _checked_ports(
    saved: Mapping[str, SavedPart], parts: Mapping[str, ir.Model], folder: Path
) -> dict[str, dict[str, Port]]:
    for name, part in saved.items():
        present = {value.name for value in (*parts[name].graph.inputs, *parts[name].graph.outputs)}
        if absent := [port for port in part.ports if port not in present]:
            raise Error(f"{folder / part.file} has no port {absent[0]!r}, which {MANIFEST} lists. {_BY_ITSELF}")
    return {name: part.ports for name, part in saved.items()}
