"""Which external data files are still read by a graph on disk."""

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
    """Those of the data files `names` that a graph in `folder` or below it reads, or that a link there leads to.

    `ignored` are graphs that are about to go. In doubt a file counts as read.
    """
    unused = {name for name in names if (folder / name).is_file()}
    present, skipped = set(unused), {folder / name for name in (*ignored, *names)}
    for file in _walk(folder) if unused else ():
        if file not in skipped:
            unused -= _find_data_of(file, {name: folder / name for name in unused})
        if not unused:
            break
    return present - unused


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        progress.report("looking for graphs that read the earlier weights")
        # These hold the drafts of saves.
        folders[:] = [name for name in folders if not name.startswith(".nbtools-")]
        yield from (Path(parent, name) for name in files)


def _find_data_of(file: Path, data: dict[str, Path]) -> set[str]:
    try:
        if not file.is_file():
            return set()
        if file.is_symlink() and (linked := {name for name, path in data.items() if file.samefile(path)}):
            return linked
        if not _is_graph(file):
            return set()
        # A copy of the whole folder reads its own copy of the data.
        return {name for name, path in data.items() if not _has_own_copy(file, path) and _mentions(file, path.name)}
    except OSError:
        return set(data) if file.suffix.lower() in _GRAPH_SUFFIXES else set()


def _is_graph(file: Path) -> bool:
    """A backup may have any name, such as `model.onnx.bak`."""
    with file.open("rb") as stream:
        start = stream.read(3)
    return file.suffix.lower() in _GRAPH_SUFFIXES or (bool(start) and starts_like_onnx(start))


def _has_own_copy(graph: Path, data: Path) -> bool:
    beside = graph.with_name(data.name)
    return beside != data and beside.is_file()


def _mentions(file: Path, name: str) -> bool:
    """A search of the bytes needs little memory, and also works on a graph that is damaged or in a text format."""
    wanted, tail = os.fsencode(name), b""
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, _BLOCK), b""):
            if wanted in tail + block:
                return True
            tail = block[-len(wanted) :]
    return False
