"""Find out which external data files are still read by a graph on disk, before a save deletes them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from nbtools.base import progress
from nbtools.graph.io.reading import starts_like_onnx

_GRAPH_SUFFIXES = (".onnx", ".ort", ".onnxtxt", ".onnxjson", ".textproto", ".txtpb", ".pbtxt", ".prototxt")
_BLOCK = 1 << 22


def find_data_in_use(folder: Path, names: Collection[str], ignored: Collection[str] = ()) -> set[str]:
    """Find which of the data files `names` are read by a graph, or are a link's target, in or below `folder`.

    `ignored` are graphs that are about to be deleted. In doubt, a file counts as in use.
    """
    unused = {name for name in names if (folder / name).is_file()}
    present, skipped = set(unused), {folder / name for name in (*ignored, *names)}
    for file in _walk_files(folder) if unused else ():
        if file not in skipped:
            unused -= _find_data_read_by(file, {name: folder / name for name in unused})
        if not unused:
            break
    return present - unused


def _walk_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        progress.report("looking for graphs that read the earlier weights")
        # These are the temporary folders of unfinished saves.
        folders[:] = [name for name in folders if not name.startswith(".nbtools-")]
        yield from (Path(parent, name) for name in files)


def _find_data_read_by(file: Path, data: dict[str, Path]) -> set[str]:
    try:
        if not file.is_file():
            return set()
        if file.is_symlink() and (linked := {name for name, path in data.items() if file.samefile(path)}):
            return linked
        if not _is_graph(file):
            return set()
        # A copy of the whole folder reads its own copy of the data.
        return {
            name for name, path in data.items() if not _has_own_copy(file, path) and _contains_name(file, path.name)
        }
    except OSError:
        return set(data) if file.suffix.lower() in _GRAPH_SUFFIXES else set()


def _is_graph(file: Path) -> bool:
    """Recognise a graph by its suffix or its first bytes, since a backup may have a name like `model.onnx.bak`."""
    with file.open("rb") as stream:
        start = stream.read(3)
    return file.suffix.lower() in _GRAPH_SUFFIXES or (bool(start) and starts_like_onnx(start))


def _has_own_copy(graph: Path, data: Path) -> bool:
    beside = graph.with_name(data.name)
    return beside != data and beside.is_file()


def _contains_name(file: Path, name: str) -> bool:
    """Search the file's bytes for `name`. That needs little memory, and works on damaged and text graphs too."""
    wanted, tail = os.fsencode(name), b""
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, _BLOCK), b""):
            if wanted in tail + block:
                return True
            tail = block[-len(wanted) :]
    return False
