"""Where the time of one call goes, by module and by operator."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from nbtools.base import progress
from nbtools.base.arguments import to_python
from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import without_indices
from nbtools.runtime.profiling import Kernel, Profiler
from nbtools.session.workspace import Workspace
from nbtools.tasks.task import Workload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The record takes a kilobyte for each node and token, and ONNX Runtime cuts it off at a million entries.
_MOST_TOKENS = 64


@dataclass(frozen=True, repr=False)
class Profile(Displayable):
    """Where one call spends its time, from ONNX Runtime's profiler.

    Attributes:
        by_module: Seconds for each module, the slowest first.
        by_operator: Seconds for each operator, the slowest first.
        kernels: Each kernel, with its `.part`, `.module`, `.operator`, `.seconds` and `.calls`.
        work: What was run.
        latency: The seconds of the whole call, with the time in Python and the profiler's own cost.
    """

    kernels: tuple[Kernel, ...]
    work: str
    latency: float

    @property
    def seconds(self) -> float:
        """The time inside the kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def by_module(self) -> dict[str, float]:
        """Seconds in each module's own nodes, the slowest first. Repeated blocks are summed, as `h.*.mlp`."""
        return self._sum_seconds_by(_label_module)

    @property
    def by_operator(self) -> dict[str, float]:
        """Seconds in each operator, the slowest first. They are those left after ONNX Runtime's own fusions."""
        return self._sum_seconds_by(lambda kernel: kernel.operator)

    def plot(self) -> Figure:
        """Plot the slowest modules and operators as bars.

        Returns:
            A matplotlib `Figure`.
        """
        figure: Figure = present("figure", self)
        return figure

    def _sum_seconds_by(self, label: Callable[[Kernel], str]) -> dict[str, float]:
        totals: Any = Counter()
        for kernel in self.kernels:
            totals[label(kernel)] += kernel.seconds
        return dict(totals.most_common())


def _label_module(kernel: Kernel) -> str:
    return "(made by ONNX Runtime)" if kernel.module is None else without_indices(kernel.module) or "(no module)"


def profile(workspace: Workspace, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Profile:
    length = to_python(keywords.get("max_new_tokens"))
    if isinstance(length, int) and length > _MOST_TOKENS:
        raise Error(f"profile() records up to {_MOST_TOKENS} new tokens, not {length}. Use benchmark() for more.")
    with progress.task("Profile"), TemporaryDirectory(prefix="nbtools-profile-", ignore_cleanup_errors=True) as folder:
        profiler = Profiler(bundle, workspace.engines.runtime_options, Path(folder))
        work = workspace.task_of(bundle).build_work(Workload.of(workspace.engines, bundle, inputs, keywords), profiler)
        # The first call loads the graphs and grows their memory.
        work.whole()
        profiler.forget()
        start = time.perf_counter()
        work.whole()
        latency = time.perf_counter() - start
        return Profile(tuple(profiler.finish()), work.description, latency)
