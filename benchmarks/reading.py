"""The floor of greedy search: the time to read a decoder's matrices once for each token."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.common import THREADS
from benchmarks.contenders import Task
from benchmarks.contenders.nbtools import opened
from benchmarks.workers import Outcome
from nbtools.graph.analysis.linear_layers import match_linear


class Reader:
    """Takes turns with the tools, and looks for the greatest number in as many bytes."""

    def __init__(self, model: str) -> None:
        bundle = opened(model).bundle
        linears = filter(None, map(match_linear, bundle[bundle.decoder].graph))
        self._size = sum(linear.matrix.size for linear in linears)

    def load(self, warm_up: Sequence[Task]) -> None:
        self._shares = np.array_split(np.ones(self._size, np.int32), THREADS)

    def run(self, task: Task) -> Outcome:
        start = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda share: [share.max() for _ in range(task.new)], self._shares))
        return Outcome(time.perf_counter() - start, [])
