"""Replace a folder's saved files all at once, or not at all.

Other tools expect fixed names such as `model.onnx`, so files do have to be swapped one by one. All are first written
to `new/`. Each file that they displace moves to `old/`, and the manifest moves last. For as long as the new manifest
is still in `new/`, the earlier save is the one that counts, and `old/` has whatever it lacks in place.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.bundle.manifest import MANIFEST, read_manifest

_WORK = ".nbtools-saving"
_NEW = f"{_WORK}/new"
_OLD = f"{_WORK}/old"


def saved_file(folder: Path, name: str) -> Path:
    """Where a file of the latest whole save lies, even if a later save was killed half-way."""
    displaced = folder / _OLD / name
    return displaced if is_unfinished(folder) and displaced.exists() else folder / name


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder in which to write a whole save, which then takes the place of the one in `folder`."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder, exclusive=True):
            _check_earlier(folder)
            _settle(folder)
            try:
                (folder / _NEW).mkdir(parents=True)
                yield folder / _NEW
                _swap(folder)
            finally:
                _settle(folder)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """A save waits for loads and other saves, and a load for a save. The system frees the lock of a killed process."""
    with ExitStack() as stack:
        # Windows and some network drives cannot lock a folder.
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def is_unfinished(folder: Path) -> bool:
    return (folder / _OLD).exists() and (folder / _NEW / MANIFEST).exists()


def _check_earlier(folder: Path) -> None:
    """Moving and removing must not reach through a link into another folder."""
    try:
        names = _listed(folder) | _listed(folder / _OLD) | (_listed(folder / _NEW) if is_unfinished(folder) else set())
    except Error as error:
        raise Error(
            f"Cannot tell which files in {folder} belong to the earlier save. Choose another folder, or empty this "
            f"one. {error}"
        ) from error
    _refuse_links(folder, {f"{place}{name}" for name in (*names, MANIFEST) for place in ("", f"{_OLD}/", f"{_NEW}/")})


def _refuse_links(folder: Path, names: set[str]) -> None:
    folders = {folder / parent for name in names for parent in Path(name).parents[:-1]}
    if links := sorted(path for path in folders if path.is_symlink()):
        raise Error(f"{links[0]} is a link, and a save stays inside its folder. Remove it, or choose another folder.")


def _swap(folder: Path) -> None:
    earlier, files = _listed(folder), _listed(folder / _NEW)
    _refuse_links(folder, files)
    taken = (name for name in sorted(files) if os.path.lexists(folder / name))
    if foreign := [name for name in taken if name not in earlier or (folder / name).is_dir()]:
        raise Error(
            f"Saving to {folder} would overwrite {', '.join(foreign)}, which nbtools did not write. "
            "Choose another folder, or move those files away."
        )
    for name in (*files, MANIFEST):
        _flush(folder / _NEW / name)
    (folder / _OLD).mkdir()
    if earlier:
        # The copy outlives the swap, to say which files are left over. It appears whole or not at all.
        _move(shutil.copyfile(folder / MANIFEST, folder / _WORK / MANIFEST), folder / _OLD / MANIFEST)
    for name in sorted(files):
        if (folder / name).exists():
            _move(folder / name, folder / _OLD / name)
        _move(folder / _NEW / name, folder / name)
    _move(folder / _NEW / MANIFEST, folder / MANIFEST)


def _settle(folder: Path) -> None:
    """Finish a save whose manifest has landed, or take back one whose manifest has not."""
    if is_unfinished(folder):
        _take_back(folder)
    elif (folder / _OLD).exists():
        for name in _listed(folder / _OLD) - _listed(folder):
            # The save has succeeded, even if Windows keeps a file that a runtime has open.
            with suppress(OSError):
                (folder / name).unlink()
    for work in (folder / _OLD, folder / _WORK):
        if work.exists():
            shutil.rmtree(work)


def _take_back(folder: Path) -> None:
    earlier = _listed(folder)
    for name in _listed(folder / _NEW):
        if (folder / _OLD / name).exists():
            _move(folder / _OLD / name, folder / name)
        elif name not in earlier and not (folder / _NEW / name).exists():
            (folder / name).unlink(missing_ok=True)


def _listed(folder: Path) -> set[str]:
    return read_manifest(folder).files if (folder / MANIFEST).exists() else set()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _flush(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
