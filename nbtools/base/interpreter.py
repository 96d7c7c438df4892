"""Avoid two costs of CPython itself, which show in work that makes millions of calls and of small objects."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

# CPython rounds the frame's half megabyte up to a whole one, and puts the frames of nested calls into the rest.
_FRAME_SLOTS = 2**16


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


def call_with_reserved_stack(function: Callable[[], T]) -> T:
    """Call `function` with the memory for all its nested frames allocated at once.

    CPython keeps frames in chunks of 16 kB, and gives a chunk back to the system as soon as it is empty. A loop at the
    end of a chunk therefore maps and unmaps memory for every call that it makes. Tracing is deep enough to cross
    several such ends. This function declares a very large frame, and so gets one large chunk.
    """
    return function()


call_with_reserved_stack.__code__ = call_with_reserved_stack.__code__.replace(co_stacksize=_FRAME_SLOTS)
