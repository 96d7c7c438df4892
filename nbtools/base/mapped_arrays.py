"""Keep large arrays in memory-mapped temporary files, whose pages the system can drop and read again.

Each array has a file of its own, with no name. Nobody else can open or change it, and the system frees it with the
array, or with the process however that ends. A file is written in full before it is mapped, and writes to the mapping
are copy-on-write. So a full disk is an error of `write`, and never a SIGBUS.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from nbtools.base.errors import Error
from nbtools.base.memory import NotEnoughMemory, release_freed_memory
from nbtools.base.wording import format_bytes

MIN_MAPPED_BYTES = 2**18
"""Smaller arrays stay in memory."""
DISK_ADVICE = "Free some space there, or set TMPDIR to a folder on a larger disk."

# Linux allows a process 65,530 mappings, and the allocator needs some of them.
_MAX_MAPPINGS = 40_000
_MIN_MAPPED_OUTPUT_BYTES = 2**25
_CHUNK_BYTES = 2**22
_FILESYSTEMS_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_MAP_FAILED = ctypes.c_void_p(-1).value

_addresses: set[int] = set()


class NotEnoughDisk(NotEnoughMemory):
    """The work was refused because its temporary files would not fit on the disk."""


def find_temporary_folder() -> Path | None:
    """Find a folder for temporary files that lies on a disk. With `None`, arrays have to stay in memory."""
    if os.name != "posix":
        return None
    return next(filter(_is_writable_disk, _list_temporary_folders()), None)


def _list_temporary_folders() -> Iterator[Path]:
    # Python reads the variable only once, and a user who has met a full disk should not have to restart.
    if named := os.environ.get("TMPDIR"):
        yield Path(named)
    with suppress(OSError):
        yield Path(tempfile.gettempdir())
    yield Path("/var/tmp")
    with suppress(RuntimeError):
        yield Path.home() / ".cache"


def _is_writable_disk(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK) and folder.is_dir() and not _is_in_memory(folder.stat().st_dev)


@cache
def _is_in_memory(device: int) -> bool:
    for partition in psutil.disk_partitions(all=True):
        with suppress(OSError):
            if partition.fstype in _FILESYSTEMS_IN_MEMORY and Path(partition.mountpoint).stat().st_dev == device:
                return True
    return False


def free_disk(folder: Path) -> int:
    """Return the bytes that can still be written in `folder`."""
    return shutil.disk_usage(folder).free


def check_disk(needed: float, what: str, folder: Path, advice: str = DISK_ADVICE) -> None:
    """Raise `NotEnoughDisk` if `what` needs more bytes than are free in `folder`."""
    if needed > free_disk(folder):
        # A graph is full of cycles, so only the collector frees the files of a dropped session or preview.
        gc.collect()
    if needed > (free := free_disk(folder)):
        sizes = f"about {format_bytes(needed)} of disk space in {folder}, and {format_bytes(free)} is free"
        raise NotEnoughDisk(f"{what} needs {sizes}. {advice}")


def is_mapped_address(address: int) -> bool:
    """Tell whether one of the temporary files is mapped at `address`."""
    return address in _addresses


def is_mapped(array: np.ndarray) -> bool:
    """Tell whether `array`, or the one that it is a view of, lies in a temporary file."""
    return is_mapped(array.base) if isinstance(array.base, np.ndarray) else is_mapped_address(array.ctypes.data)


def should_map(nbytes: int) -> bool:
    """Tell whether an array of this size is worth a file, and can have one."""
    return nbytes >= MIN_MAPPED_BYTES and len(_addresses) < _MAX_MAPPINGS and find_temporary_folder() is not None


def map_array(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of `array` in a temporary file, or `array` itself if it is small or in one already."""
    if array.dtype.hasobject or is_mapped(array) or not should_map(array.nbytes):
        return array
    step = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
    (copy,) = map_chunks((array[start : start + step] for start in range(0, len(array), step)), array.nbytes)
    return copy.view(array.dtype).reshape(array.shape)


def map_large_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Move to temporary files those outputs of a run that are too large to keep in memory, such as long logits."""
    large = {name: each for name, each in outputs.items() if is_large_output(getattr(each, "nbytes", 0))}
    if not large:
        return dict(outputs)
    # The run's activations were large too.
    release_freed_memory()
    return {**outputs, **{name: map_array(each) for name, each in large.items() if isinstance(each, np.ndarray)}}


def is_large_output(nbytes: int) -> bool:
    """Tell whether an output is worth the time to write it. It is read only a few times, unlike a weight."""
    return nbytes >= _MIN_MAPPED_OUTPUT_BYTES and should_map(nbytes)


def map_chunks(chunks: Iterable[np.ndarray], nbytes: int, copies: int = 1) -> list[np.ndarray]:
    """Write `nbytes` in `chunks` to a temporary file, and map it as that many `copies` of a flat uint8 array.

    The copies share their pages until one is written to. Ask `should_map` first.
    """
    folder = find_temporary_folder()
    assert folder is not None
    check_disk(nbytes, "The next temporary file", folder)
    try:
        with tempfile.TemporaryFile(prefix="nbtools-", dir=folder) as file:
            for chunk in chunks:
                file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
            file.flush()
            if file.tell() != nbytes:
                raise Error(f"A weight of {nbytes:,} bytes gave {file.tell():,}. If its file was changed, try again.")
            return [np.asarray(_Mapping(file.fileno(), nbytes)) for _ in range(copies)]
    except OSError as error:
        if error.errno == errno.ENOMEM:
            advice = "Raise `ulimit -v` or `ulimit -d`, which count mapped files too."
            raise NotEnoughMemory(f"A temporary file of {format_bytes(nbytes)} cannot be mapped. {advice}") from error
        reason = error.strerror or error
        raise NotEnoughDisk(
            f"A temporary file cannot be written to the disk, in {folder}: {reason}. {DISK_ADVICE}"
        ) from error


class _Mapping:
    """A private mapping of a file, which NumPy takes as an array of bytes.

    Python's `mmap` would keep a descriptor open for each file, and a process may often have only 256 or 1,024.
    """

    def __init__(self, descriptor: int, nbytes: int) -> None:
        address = _load_libc().mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _addresses.add(address)
        # At exit, another thread may still read it.
        weakref.finalize(self, _unmap, address, nbytes).atexit = False
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}


def _unmap(address: int, nbytes: int) -> None:
    _addresses.discard(address)
    _load_libc().munmap(address, nbytes)


@cache
def _load_libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
