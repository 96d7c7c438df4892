"""Avoid two costs of CPython itself, which show in work that makes millions of calls and of small objects."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import psutil

T = TypeVar("T")

# CPython rounds the frame's half megabyte up to a whole one, and puts the frames of nested calls into the rest.
_FRAME_SLOTS = 2**16
_NEVER = 2**31 - 1
_MOST_UNCOLLECTED_BYTES = 500_000_000
_bytes_since_collection = 0


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, for work that keeps its many small objects to the end, so that it frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def importing_without_collections() -> Iterator[None]:
    """Pause the cycle collector while large packages are imported, and file their objects as old ones afterwards.

    Otherwise it walks the million objects of torch and transformers again and again, and frees next to nothing.
    """
    with pause_garbage_collection():
        yield
        # This pair moves every object to the oldest generation at no cost. It would thaw what a user has frozen.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()


@contextmanager
def deferring_full_collections(may_collect_first: bool = True) -> Iterator[None]:
    """Put off Python's full garbage collections while many long-lived objects are made, such as a graph's nodes.

    Each one walks the whole process, which beside PyTorch takes longer than loading thousands of nodes, and frees
    nothing of the new graph. Earlier graphs are cyclic garbage, though, so one runs once enough may have piled up.
    Work that makes no new weights has no need of that room, and passes `may_collect_first=False`.
    """
    global _bytes_since_collection
    thresholds, process = gc.get_threshold(), psutil.Process()
    if may_collect_first and _bytes_since_collection > _MOST_UNCOLLECTED_BYTES:
        _bytes_since_collection = 0
        gc.collect()
    start = process.memory_info().rss
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        # Another thread that is inside this block will restore them.
        if thresholds[2] != _NEVER:
            gc.set_threshold(*thresholds)
        _bytes_since_collection += max(0, process.memory_info().rss - start)


def call_with_reserved_stack(function: Callable[[], T]) -> T:
    """Call `function` with the memory for all its nested frames allocated at once.

    CPython keeps frames in chunks of 16 kB, and gives a chunk back to the system as soon as it is empty. A loop at the
    end of a chunk therefore maps and unmaps memory for every call that it makes. Tracing is deep enough to cross
    several such ends. This function declares a very large frame, and so gets one large chunk.
    """
    return function()


call_with_reserved_stack.__code__ = call_with_reserved_stack.__code__.replace(co_stacksize=_FRAME_SLOTS)
