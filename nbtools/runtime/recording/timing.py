"""Time the nodes of a recorded run, by running its inputs through the whole graph under ONNX Runtime's profiler."""

from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import onnxruntime as ort

from nbtools.bundle.bundle import Bundle
from nbtools.graph.snapshot import snapshot
from nbtools.runtime.profiling import Profiler
from nbtools.runtime.recording.graph_run import GraphRun

# A short run is repeated, since one alone is mostly noise.
_MAX_REPEATS = 5
_ENOUGH_SECONDS = 0.05


def time_nodes(run: GraphRun) -> dict[ir.Node | None, float]:
    """Measure each node's seconds in a warm run. A fused kernel counts for one of its nodes, or else for `None`."""
    named = snapshot(run.model)
    originals = dict(zip(named.graph.all_nodes(), run.model.graph.all_nodes(), strict=True))
    # The profile knows a node only by its name, which ONNX allows to be empty.
    for number, node in enumerate(originals):
        node.name = f"node{number}"
    feeds, options = run.fetch_inputs(), run.plan.runtime_options
    buffers = {
        run.bound[name]: ort.OrtValue.ortvalue_from_numpy(feeds.pop(name).copy(), options.device)
        for name in run.bound.keys() & feeds.keys()
    }
    with TemporaryDirectory(prefix="nbtools-profile-", ignore_cleanup_errors=True) as folder:
        profiler = Profiler(Bundle({run.part: named}), options, Path(folder))
        runner = profiler.runner(run.part)
        fixed = {name: buffers[address] for name, address in run.bound.items() if address in buffers}
        binding = runner.bind(fixed) if fixed else None
        runner.run(feeds, binding=binding)
        profiler.forget()
        start, repeats = time.perf_counter(), 0
        while not repeats or (repeats < _MAX_REPEATS and time.perf_counter() - start < _ENOUGH_SECONDS):
            runner.run(feeds, binding=binding)
            repeats += 1
        kernels = profiler.finish()
    seconds: dict[ir.Node | None, float] = defaultdict(float)
    for kernel in kernels:
        seconds[kernel.node and originals[kernel.node]] += kernel.seconds / repeats
    return dict(seconds)
