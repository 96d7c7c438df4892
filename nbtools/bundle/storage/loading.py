"""Load a saved folder as a bundle and its recipe. Damaged files are reported here, before anything uses them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.recipe import RECIPE, Recipe
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ModelSpec
from nbtools.bundle.storage.assets import read_asset
from nbtools.bundle.storage.folder_plan import name_data_file
from nbtools.bundle.storage.hub import ModelLocation, locate_model
from nbtools.bundle.storage.identity import Lineage
from nbtools.bundle.storage.manifest import (
    COPY_AGAIN,
    MANIFEST,
    FailedParity,
    Manifest,
    SavedPart,
    checksum_file,
    hash_saved_file,
    read_manifest,
)
from nbtools.bundle.storage.migration import infer_audio_roles, infer_cache
from nbtools.bundle.storage.skeletons import read_skeleton
from nbtools.bundle.storage.transaction import is_unfinished, locked, resolve_saved_file
from nbtools.bundle.thresholds import complete_saved_thresholds
from nbtools.graph.io.external import DataFiles, lies_within
from nbtools.graph.io.reading import as_model, read_model
from nbtools.graph.values import dims_of, name_of
from nbtools.graph.weights import share_storage

_LOAD_BY_PATH = "If a graph was replaced on purpose, load it by its own path."


@dataclass(frozen=True)
class LoadedFolder:
    """All that a session restores from a saved folder."""

    bundle: Bundle
    recipe: Recipe
    lineage: Lineage
    failures: tuple[FailedParity, ...]
    parity: str | None
    """The last measured parity, in words."""


def load_bundle(folder: Path, title: str = "") -> LoadedFolder:
    """Read all of a saved folder, under a lock that keeps out a concurrent save."""
    with (
        progress.task("Loading"),
        explain_errors(f"Cannot read {folder}", "Check its permissions."),
        locked(folder, exclusive=False),
    ):
        saved = _read_complete_manifest(folder)
        # First, so that an edit made during the load counts as one that was not loaded.
        digests = {
            name: hash_saved_file(resolve_saved_file(folder, name))
            for name in (*saved.model_files, MANIFEST)
            if name not in saved.data
        }
        assets = {name: read_asset(resolve_saved_file(folder, name)) for name in saved.assets}
        recipe = Recipe.load(resolve_saved_file(folder, RECIPE))
        parts = read_graphs(folder, saved)
        ports = _validate_ports(saved.parts, parts, folder)
        spec = complete_saved_thresholds(saved.text, assets) or saved.forward or ModelSpec()
        bundle = Bundle(parts, ports, saved.origin, spec, saved.record, assets, saved.lossy, opened_from=title)
        bundle = _add_inner_graphs(bundle, saved, folder) if saved.search else _add_cache(bundle, saved, folder)
        return LoadedFolder(bundle, recipe, _trace_lineage(bundle, saved, digests), saved.failures, saved.parity)


def open_graphs(source: object) -> Mapping[str, ir.Model]:
    """Return by name the graphs of a path, a hub id, a `ModelProto`, an `onnx_ir.Model`, a bundle or a session."""
    if isinstance(source, str | os.PathLike):
        location = locate_model(source)
        return load_bundle(location.path, location.name).bundle if location.path.is_dir() else load_file(location)
    if isinstance(source, onnx.ModelProto | ir.Model):
        return {MODEL: as_model(source)}
    if not isinstance(bundle := getattr(source, "bundle", source), Bundle):
        raise Error(
            "Expected a path, an onnx.ModelProto, an onnx_ir.Model or a session, "
            f"but got {type(source).__name__}. "
            "A step has .diff and .view() of its own, and a PyTorch model goes to nb.export first."
        )
    return bundle


def load_file(location: ModelLocation) -> Bundle:
    """Load a plain ONNX file as a bundle of one graph."""
    with progress.task("Loading"):
        return Bundle({MODEL: read_model(location.path, data=location.data)}, opened_from=location.name)


def _trace_lineage(bundle: Bundle, saved: Manifest, digests: Mapping[str, str]) -> Lineage:
    """Record which files were loaded, and which of them were edited by hand since the save."""
    # Where no digests were recorded, any config may have been edited.
    suspects = saved.assets if saved.fingerprint is None else digests
    edits = {name: digests[name] for name in suspects if digests[name] != saved.digests.get(name)}
    return Lineage(bundle, saved.fingerprint, saved.edits | edits, frozenset((*saved.edits.items(), *digests.items())))


def _read_complete_manifest(folder: Path) -> Manifest:
    """Read the manifest, and check that the folder has the files that it lists."""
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
    needed = sorted(saved.model_files - set(saved.data))
    if missing := [name for name in needed if not resolve_saved_file(folder, name).is_file()]:
        raise Error(f"{folder} lacks {', '.join(missing)}. {COPY_AGAIN}")
    # The next save would carry a copy of whatever such a link leads to.
    if links := [name for name in saved.assets if not lies_within(name, folder, folder / MANIFEST)]:
        raise Error(f"{folder / links[0]} is a link to a file outside its folder. Put a copy in its place.")
    return saved


def read_graphs(folder: Path, saved: Manifest) -> dict[str, ir.Model]:
    """Read the graphs that `saved` lists, and verify the checksums of their weights."""
    data, parts = DataFiles(), {}
    for name, part in saved.parts.items():
        # A data file of a fixed name is displaced like its graph, if a later save was killed half-way.
        data_folder = resolve_saved_file(folder, name_data_file(part.file)).parent
        parts[name] = read_model(resolve_saved_file(folder, part.file), data_folder, data)
    for name, checksum in saved.checksums.items():
        if (file := resolve_saved_file(folder, name)) in data.bytes_read and checksum_file(file) != checksum:
            raise Error(f"{folder / name} is damaged: it differs from what was saved. {COPY_AGAIN} {_LOAD_BY_PATH}")
    # A single file holds a copy for each subgraph that was asked to have its own.
    share_storage(parts.values())
    return parts


def _add_inner_graphs(bundle: Bundle, saved: Manifest, folder: Path) -> Bundle:
    """Restore the graphs inside a single file from their skeletons and its weights."""
    parts = {
        name: read_skeleton(resolve_saved_file(folder, part.file), bundle[MODEL]) for name, part in saved.inner.items()
    }
    inner = replace(bundle, parts=parts, ports=_validate_ports(saved.inner, parts, folder))
    return replace(bundle, search=saved.search, inner=_add_cache(inner, saved, folder))


def _add_cache(bundle: Bundle, saved: Manifest, folder: Path) -> Bundle:
    """Add the declaration of the decoder's state, after checking it against the graphs."""
    if saved.cache is None:
        return infer_audio_roles(bundle) if saved.forward and saved.forward.audio else infer_cache(bundle)
    bundle = replace(bundle, cache=saved.cache)
    for part, model in bundle.items():
        ports = bundle.named(part, Role.PAST, Role.CROSS)
        for value in (value for value in model.graph.inputs if value.name in ports and value.shape is not None):
            state = bundle.states[ports[name_of(value)]]
            last_axis = max(state.batch_axis, state.sequence_axis or 0)
            if state.batch_axis == state.sequence_axis or last_axis >= len(dims_of(value) or []):
                raise Error(f"{folder / MANIFEST} declares axes that {value.name} does not have. {COPY_AGAIN}")
    return bundle


def _validate_ports(
    saved: Mapping[str, SavedPart], parts: Mapping[str, ir.Model], folder: Path
) -> dict[str, dict[str, Port]]:
    for name, part in saved.items():
        present = {value.name for value in (*parts[name].graph.inputs, *parts[name].graph.outputs)}
        if absent := [port for port in part.ports if port not in present]:
            raise Error(f"{folder / part.file} has no port {absent[0]!r}, which {MANIFEST} lists. {_LOAD_BY_PATH}")
    return {name: part.ports for name, part in saved.items()}
