"""How much memory is left. Linux grants more than it has, and kills the process that then uses it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes

LITTLE = 100_000_000
"""A need of up to so many bytes is not worth a look."""

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of control groups, by its name for the controller: the limit, the use, and its share of file cache.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


class NotEnoughMemory(Error):
    """The work was refused for its size, and nothing is wrong with the model."""


def check_memory(needed: float, what: str, advice: str) -> None:
    if needed > LITTLE and needed > (free := free_memory()):
        sizes = f"about {format_bytes(needed)} of memory, and {format_bytes(free)} is free"
        raise NotEnoughMemory(f"{what} needs {sizes}. {advice}")


def free_memory() -> int:
    """The least that the machine, a container and `ulimit -v` leave to this process."""
    if sys.platform != "linux":
        # Other systems make room by swapping, or refuse the allocation.
        return int(psutil.virtual_memory().total)
    process = psutil.Process()
    cap, _ = process.rlimit(psutil.RLIMIT_AS)
    under_cap = [] if cap == psutil.RLIM_INFINITY else [cap - process.memory_info().vms]
    return max(0, min([psutil.virtual_memory().available, *under_cap, *_left_by_groups()]))


def _left_by_groups() -> Iterator[int]:
    """A limit may be set on the process's own control group or on any above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _ACCOUNTS:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                # A group with no limit has "max" for one, and a container does not see those above its own.
                with suppress(OSError, ValueError):
                    yield _left_by(_ALL_GROUPS / controller / group, *_ACCOUNTS[controller])


def _left_by(group: Path, limit: str, use: str, caches: tuple[str, ...]) -> int:
    left = int((group / limit).read_text()) - int((group / use).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return left + sum(int(counts.get(name, 0)) for name in caches)
