"""Replace a folder's saved files all at once, or not at all.

Other tools expect fixed names such as `model.onnx`, so files do have to be swapped one by one. All are first written
to `new/`. Each file that they displace moves to `old/`, and the manifest moves last. For as long as the new manifest
is still in `new/`, the earlier save is the one that counts, and `old/` has whatever it lacks in place.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from nbtools.base.errors import Error
from nbtools.bundle.storage.leftovers import remove_leftovers
from nbtools.bundle.storage.manifest import MANIFEST, find_manifest

Plan = TypeVar("Plan")

_WORK = ".nbtools-saving"
_NEW = f"{_WORK}/new"
_OLD = f"{_WORK}/old"


def resolve_saved_file(folder: Path, name: str) -> Path:
    """Return the path of a file of the latest complete save, even if a later save was killed half-way."""
    displaced = folder / _OLD / name
    if not (is_unfinished(folder) and os.path.lexists(displaced)):
        return folder / name
    # A relative link still means what it meant in its own place.
    return (folder / name).parent / displaced.readlink() if displaced.is_symlink() else displaced


@contextmanager
def replacing(folder: Path, prepare: Callable[[], Plan]) -> Iterator[tuple[Path, Plan]]:
    """Yield an empty folder in which to write a whole save, which then takes the place of the one in `folder`.

    `prepare` is called first, when no other save can change the folder, and its result is yielded too. It raises to
    keep what is there.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder, exclusive=True):
            _check_earlier(folder)
            _recover(folder)
            plan = prepare()
            try:
                (folder / _NEW).mkdir(parents=True)
                yield folder / _NEW, plan
                _swap(folder)
            finally:
                _recover(folder)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Lock the folder against other saves and loads. The system frees the lock of a killed process."""
    with ExitStack() as stack:
        # Windows and some network drives cannot lock a folder.
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def is_unfinished(folder: Path) -> bool:
    """Whether a save was killed while it was swapping files."""
    return (folder / _OLD).exists() and (folder / _NEW / MANIFEST).exists()


def _check_earlier(folder: Path) -> None:
    """Refuse links, through which moving and removing would reach into another folder."""
    names = (
        _list_saved_files(folder)
        | _list_saved_files(folder / _OLD)
        | (_list_saved_files(folder / _NEW) if is_unfinished(folder) else set())
    )
    for manifest in filter(None, map(find_manifest, (folder, folder / _OLD))):
        names.update(manifest.retained, manifest.owned_files)
    _refuse_links(folder, {f"{place}{name}" for name in (*names, MANIFEST) for place in ("", f"{_OLD}/", f"{_NEW}/")})


def _refuse_links(folder: Path, names: set[str]) -> None:
    folders = {folder / parent for name in names for parent in Path(name).parents[:-1]}
    if links := sorted(path for path in folders if path.is_symlink()):
        raise Error(f"{links[0]} is a link, and a save stays inside its folder. Remove it, or choose another folder.")


def _swap(folder: Path) -> None:
    """Move the staged files into place, and the manifest last."""
    earlier, files = _list_saved_files(folder), _list_saved_files(folder / _NEW)
    _refuse_links(folder, files)
    if taken := [name for name in sorted(files) if (folder / name).is_dir()]:
        raise Error(
            f"Saving to {folder} would overwrite {', '.join(taken)}, which is a folder. "
            "Choose another folder, or move that one away."
        )
    for name in (*files, MANIFEST):
        _flush(folder / _NEW / name)
    (folder / _OLD).mkdir()
    if earlier:
        # The copy outlives the swap, to say which files are left over. It appears whole or not at all.
        _move(shutil.copyfile(folder / MANIFEST, folder / _WORK / MANIFEST), folder / _OLD / MANIFEST)
    for name in sorted(files):
        if os.path.lexists(folder / name):
            _move(folder / name, folder / _OLD / name)
        _move(folder / _NEW / name, folder / name)
    _move(folder / _NEW / MANIFEST, folder / MANIFEST)


def _recover(folder: Path) -> None:
    """Finish a save whose manifest is in place, or roll back one whose manifest is not."""
    if is_unfinished(folder):
        _roll_back(folder)
    elif (earlier := find_manifest(folder / _OLD)) and (current := find_manifest(folder)):
        remove_leftovers(folder, earlier, current)
    for work in (folder / _OLD, folder / _WORK):
        if work.exists():
            shutil.rmtree(work)


def _roll_back(folder: Path) -> None:
    """Reverse each move in turn, so that the rollback can itself be interrupted and run again."""
    earlier = manifest.owned_files if (manifest := find_manifest(folder)) else set()
    for name in _list_saved_files(folder / _NEW):
        placed, displaced, staged = folder / name, folder / _OLD / name, folder / _NEW / name
        if not staged.exists() and placed.exists() and (os.path.lexists(displaced) or name not in earlier):
            _move(placed, staged)
        if os.path.lexists(displaced):
            _move(displaced, placed)


def _list_saved_files(folder: Path) -> set[str]:
    """List the files of the folder's manifest. An unreadable one lists none, so that nothing is removed by it."""
    return manifest.files if (manifest := find_manifest(folder)) else set()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _flush(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
