"""What keeps a long pass from taking the kernel with it: a look at the memory first, and an ear for interrupts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base import progress
from nbtools.base.memory import check_memory
from nbtools.runtime.footprint import Shapes, peak_bytes

T = TypeVar("T")

_SECONDS_PER_LOOK = 0.1
# ONNX Runtime keeps its working memory for the next pass. After one that took more, it is told to hand it back.
_MOST_KEPT_BYTES = 1e9


class Guard:
    """It costs about 0.2 ms a pass, so the steps of a generation go without."""

    def __init__(self, graph: ir.Graph, part: str, device: str) -> None:
        self._graph, self._part, self._device = graph, part, device
        self._shapes: Shapes = {}
        self._needed = self._granted = 0

    def run(self, call: Callable[[ort.RunOptions], T], feeds: Mapping[str, np.ndarray]) -> T:
        options = ort.RunOptions()
        # A GPU that runs out says so.
        if self._device == "cpu":
            self._check({name: np.shape(array) for name, array in feeds.items()})
        if self._needed > _MOST_KEPT_BYTES:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return _interruptibly(call, options, f"running the {self._part}")

    def _check(self, shapes: Shapes) -> None:
        if shapes != self._shapes:
            self._shapes, self._needed = shapes, peak_bytes(self._graph, shapes)
        # What an earlier pass got may still be held for this one, and then does not count as free.
        if self._needed > self._granted:
            name, shape = next(iter(shapes.items()))
            asked = f"One pass of the {self._part} on {name} of shape {tuple(shape)}"
            check_memory(self._needed, asked, "Pass fewer rows at a time, or shorter ones.")
            self._granted = self._needed


def _interruptibly(call: Callable[[ort.RunOptions], T], options: ort.RunOptions, doing: str) -> T:
    """Python hears of an interrupt only between calls, so `call` gets a thread of its own and this one stays free.

    ONNX Runtime stops before its next node. That is waited for, so nothing writes into a cache afterwards.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(call, options)
            while not wait([running], _SECONDS_PER_LOOK).done:
                progress.report(doing)
        finally:
            options.terminate = True
    return running.result()
