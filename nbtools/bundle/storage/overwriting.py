"""Find what a save would destroy in a folder, and refuse it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.paths import OverwriteError, hash_file
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.recipe import RECIPE, Recipe
from nbtools.bundle.storage.identity import Lineage, describe_config
from nbtools.bundle.storage.leftovers import find_checkpoint
from nbtools.bundle.storage.loading import read_graphs
from nbtools.bundle.storage.manifest import (
    MANIFEST,
    Manifest,
    SavedPrecision,
    hash_saved_file,
    is_edited,
    list_precision_files,
    read_manifest,
)
from nbtools.graph.diff import compare
from nbtools.graph.io.data_usage import find_data_in_use


@dataclass(frozen=True)
class PlannedSave:
    """What a save is about to write."""

    bundle: Bundle
    lineage: Lineage
    graphs: Collection[str]
    """The names of the .onnx files."""
    contents: Mapping[str, bytes]
    """The other files by name, except for the weights and the manifest."""
    states: Sequence[tuple[Recipe, Bundle]]
    """Every state that the session can reach by undo and redo, with its recipe."""
    card: str
    """The name of the model card among `contents`."""
    data: Collection[str]
    """The data files whose names are fixed."""
    precisions: Mapping[str, SavedPrecision]
    """All that the folder will hold, this one included."""

    @property
    def files(self) -> set[str]:
        return {*self.graphs, *self.contents, *self.data}

    @property
    def kept(self) -> set[str]:
        """The files of the other precisions, which stay as they are."""
        return list_precision_files(self.precisions.values()) - self.files


def is_same_model(earlier: Manifest, bundle: Bundle, lineage: Lineage) -> bool:
    """Whether nothing shows that the folder holds another model. An extracted module keeps the whole's fingerprint."""
    is_same_kind = (earlier.origin.model_class, earlier.origin.task) == (bundle.origin.model_class, bundle.origin.task)
    return is_same_kind and earlier.fingerprint in (None, lineage.fingerprint)


def check_nothing_is_lost(folder: Path, save: PlannedSave) -> None:
    """Raise unless all that `save` replaces in `folder` is an unedited save of the same model with the same graphs."""
    try:
        earlier = read_manifest(folder) if os.path.lexists(folder / MANIFEST) else None
    except Error as error:
        cause = f"Cannot tell which files in {folder} belong to the earlier save. {error}"
        raise OverwriteError(cause, "folder") from error
    if losses := list(_find_losses(folder, earlier, save)):
        raise OverwriteError(f"Saving to {folder} would {'. It would also '.join(losses)}.", "folder")


def _find_losses(folder: Path, earlier: Manifest | None, save: PlannedSave) -> Iterator[str]:
    """Yield each loss as a phrase that follows "Saving would"."""
    # The earlier card is either replaced unedited or left alone.
    listed = {*earlier.owned_files, MANIFEST} - save.kept - ({earlier.card} - {save.card}) if earlier else set()
    present = {name for name in (*listed, *save.files) if os.path.lexists(folder / name)}
    if unrelated := present - listed:
        yield f"overwrite {_join(unrelated)}, which nbtools did not write"
    if links := {name for name in present & listed if (folder / name).is_symlink()}:
        yield f"replace the link{'s' * (len(links) > 1)} {_join(links)}"
    if in_use := save.data and find_data_in_use(folder, save.data, {*save.files, *listed}):
        yield f"replace {_join(in_use)}, which another graph in the folder reads"
    changed = {name for name in save.bundle.assets if not _is_known(folder, name, save)}
    if (checkpoint := find_checkpoint(folder)) and (earlier is None or changed):
        yield f"change how the checkpoint in {checkpoint} loads" + (f", by writing {_join(changed)}" if changed else "")
    if earlier:
        files = {name for name in present & listed if (folder / name).is_file()}
        yield from _find_losses_of_save(folder, earlier, files, save)


def _find_losses_of_save(folder: Path, earlier: Manifest, files: set[str], save: PlannedSave) -> Iterator[str]:
    deleted = files - {*save.files, *earlier.data, *(part.file for part in earlier.inner.values()), MANIFEST}
    fates = {"overwrite": files & save.files, "delete": deleted | (files & set(earlier.data))}
    effect = " and ".join(f"{verb} {_join(names)}" for verb, names in fates.items() if names)
    name = earlier.origin.hub_id or earlier.origin.model_class or "an ONNX file"
    if not effect:
        return
    graphs = {part.file for part in earlier.parts.values()} - save.kept
    if not is_same_model(earlier, save.bundle, save.lineage):
        yield f"{effect}. These belong to another model ({name}), with other weights, graphs or another config"
    elif deleted or (graphs and graphs != set(save.graphs)):
        yield f"{effect}. The earlier save has other graphs or files than this one"
    elif earlier.fingerprint is None:
        if unknown := _find_unknown_files(folder, earlier, files, save):
            yield (
                f"replace {_join(unknown)}, which this session can neither write again nor has loaded. "
                "An older nbtools saved the folder, and did not record its model or whether a file was edited"
            )
    elif edited := {name for name in files if _holds_unknown_edit(folder, name, earlier, save)}:
        yield f"discard edits to {_join(edited)}, which this session has not loaded. To keep them, nb.load the folder"


def _holds_unknown_edit(folder: Path, name: str, earlier: Manifest, save: PlannedSave) -> bool:
    if name in earlier.checksums:
        return is_edited(folder, name, earlier)
    # An edit that a session has loaded and saved back is in the record, and still no export would bring it back.
    is_inherited = name in earlier.edits and (name, earlier.edits[name]) not in save.lineage.loaded
    return (is_inherited or is_edited(folder, name, earlier)) and not _is_known(folder, name, save)


def _is_known(folder: Path, name: str, save: PlannedSave) -> bool:
    """Whether the session has loaded this very file, or is about to write the same bytes."""
    if not (file := folder / name).is_file():
        return False
    if name in save.contents and hash_file(file) == hash_file(save.contents[name]):
        return True
    return (name, hash_saved_file(file)) in save.lineage.loaded


def _find_unknown_files(folder: Path, earlier: Manifest, files: set[str], save: PlannedSave) -> set[str]:
    """Find the files that may hold something unique, in a folder that records no fingerprint or digests."""
    unknown = {name for name in files - {*earlier.data, MANIFEST} if not _is_known(folder, name, save)}
    graphs = {RECIPE, *(part.file for part in (*earlier.parts.values(), *earlier.inner.values()))}
    if unknown & graphs and _holds_a_state(folder, earlier, save.states):
        unknown -= graphs
    unknown -= {name for name in unknown if _is_same_config(folder / name, save.contents.get(name))}
    return unknown | {name for name in files & set(earlier.data) if is_edited(folder, name, earlier)}


def _holds_a_state(folder: Path, earlier: Manifest, states: Sequence[tuple[Recipe, Bundle]]) -> bool:
    """Whether the folder holds the graphs of one of the session's own states."""
    try:
        recipe = Recipe.load(folder)
        candidates = [state for steps, state in states if steps == recipe]
        graphs = read_graphs(folder, earlier) if candidates else {}
    except Error:
        return False
    return any(_list_notes(graphs) == _list_notes(state) and not compare(graphs, state) for state in candidates)


def _list_notes(graphs: Mapping[str, ir.Model]) -> dict[str, object]:
    """List the doc strings and metadata, which a user may have edited and a diff ignores."""
    return {
        part: [(holder.doc_string or "", dict(holder.metadata_props)) for holder in (model, model.graph)]
        for part, model in graphs.items()
    }


def _is_same_config(file: Path, content: bytes | None) -> bool:
    if content is None or not file.name.endswith("config.json"):
        return False
    try:
        return describe_config(file.read_bytes()) == describe_config(content)
    except ValueError:
        return False


def _join(names: Collection[str]) -> str:
    return ", ".join(sorted(names))
