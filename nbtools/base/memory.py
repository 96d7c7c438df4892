"""Check free memory before a large allocation. Linux overcommits, and kills the process instead of refusing it."""

from __future__ import annotations

import ctypes
import gc
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes

LITTLE = 100_000_000
"""Allocations of up to this many bytes are not checked."""

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller name ("" in cgroup v2): the files of the limit and the usage, and the keys of the page cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


class NotEnoughMemory(Error):
    """The work was refused because it would not fit in memory. Nothing is wrong with the model."""


def check_memory(needed: float, what: str, advice: str) -> None:
    """Raise `NotEnoughMemory`, with `advice`, if `what` needs more bytes than are free."""
    if needed <= LITTLE or needed <= free_memory():
        return
    gc.collect()
    release_freed_memory()
    if needed > (free := free_memory()):
        sizes = f"about {format_bytes(needed)} of memory, and {format_bytes(free)} is free"
        raise NotEnoughMemory(f"{what} needs {sizes}. {advice}")


def check_address_space(needed: float, what: str) -> None:
    """Raise `NotEnoughMemory` if `what` maps more bytes than `ulimit -v` leaves, which counts files as memory."""
    if needed > max(LITTLE, free := _free_address_space()):
        sizes = f"about {format_bytes(needed)} of memory, and {format_bytes(free)} is free under `ulimit -v`"
        raise NotEnoughMemory(f"{what} needs {sizes}, which counts mapped files too. Raise that limit.")


def release_freed_memory() -> None:
    """Give the system the memory that glibc's allocator has kept for later, which can be gigabytes."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def free_memory() -> int:
    """Return the bytes that this process can still use, within the machine, its container and `ulimit -v`."""
    if sys.platform != "linux":
        # Other systems make room by swapping, or refuse the allocation.
        return int(psutil.virtual_memory().total)
    return int(max(0, min(psutil.virtual_memory().available, _free_address_space(), *_read_cgroup_headrooms())))


def _free_address_space() -> float:
    if sys.platform != "linux":
        return math.inf
    process = psutil.Process()
    cap, _ = process.rlimit(psutil.RLIMIT_AS)
    return math.inf if cap == psutil.RLIM_INFINITY else int(max(0, cap - process.memory_info().vms))


def _read_cgroup_headrooms() -> Iterator[int]:
    """Yield the free bytes under the process's own cgroup and each ancestor, since any may set a limit."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                # An unlimited group's file says "max", and a container cannot see the groups above its own.
                with suppress(OSError, ValueError):
                    yield _read_headroom(_CGROUP_ROOT / controller / group, *_CGROUP_FILES[controller])


def _read_headroom(group: Path, limit: str, usage: str, caches: tuple[str, ...]) -> int:
    left = int((group / limit).read_text()) - int((group / usage).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return left + sum(int(counts.get(name, 0)) for name in caches)
