"""Collect ONNX Runtime's profile of each kernel that it runs, and trace the kernels back to their modules."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import module_of
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner, RuntimeOptions

_SUFFIX = "_kernel_time"
# What ONNX Runtime puts around the name of a node when it rewrites it.
_DECORATION = re.compile(r"^fused |(/[^/]*|_[^_/]*)$")


@dataclass(frozen=True)
class Kernel:
    """One node as ONNX Runtime ran it, after its own fusions."""

    part: str
    module: str | None
    """`None` if ONNX Runtime made the node and left no trace of what it replaced."""
    operator: str
    seconds: float
    """Without the time of the nodes in its subgraphs."""
    calls: int
    node: ir.Node | None = field(default=None, repr=False, compare=False)
    """The node that it came from, if that is known."""


class Profiler(Engine):
    """An engine with ONNX Runtime's profiler switched on, which writes its files to `folder`."""

    def __init__(self, bundle: Bundle, runtime_options: RuntimeOptions, folder: Path) -> None:
        super().__init__(bundle, runtime_options)
        self._folder = folder
        self._profiling_runners: dict[str, _ProfilingRunner] = {}

    def runner(self, part: str) -> Runner:
        if part not in self._profiling_runners:
            prefix = self._folder / str(len(self._profiling_runners))
            self._profiling_runners[part] = _ProfilingRunner(self.bundle[part], self.runtime_options, part, prefix)
        return self._profiling_runners[part]

    def forget(self) -> None:
        """Leave the runs so far out of the profile, as warm-up."""
        for runner in self._profiling_runners.values():
            runner.warmup_runs = runner.runs

    def finish(self) -> list[Kernel]:
        """Stop profiling, and return the time of each kernel in every graph."""
        return [kernel for part, runner in self._profiling_runners.items() for kernel in _sum_kernels(part, runner)]


class _ProfilingRunner(Runner):
    """Profiles one graph, and counts its runs."""

    def __init__(self, model: ir.Model, runtime_options: RuntimeOptions, part: str, prefix: Path) -> None:
        self._prefix = prefix
        self.runs = 0
        self.warmup_runs = 0
        super().__init__(model, runtime_options, part)

    def _create_options(self, runtime_options: RuntimeOptions) -> ort.SessionOptions:
        options = super()._create_options(runtime_options)
        options.enable_profiling = True
        options.profile_file_prefix = str(self._prefix)
        return options

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.runs += 1
        return super().run(*args, **kwargs)

    def events(self) -> list[dict[str, Any]]:
        """Stop profiling and return the kernel events in the order in which they ended, so a loop follows its body."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        ends = [0, *(index for index, event in enumerate(events) if event["name"] == "model_run")]
        return [event for event in events[ends[self.warmup_runs] :] if event["name"].endswith(_SUFFIX)]


def _sum_kernels(part: str, runner: _ProfilingRunner) -> Iterator[Kernel]:
    """Sum the time and the calls of each kernel, without the time of the kernels nested in it."""
    microseconds, calls = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    ended: list[dict[str, Any]] = []
    for event in runner.events():
        own = event["dur"]
        while ended and ended[-1]["ts"] > event["ts"]:
            own -= ended.pop()["dur"]
        ended.append(event)
        key = event["name"].removesuffix(_SUFFIX), event["args"]["op_name"]
        microseconds[key] += max(own, 0)
        calls[key] += 1
    for key, node in zip(calls, _find_source_nodes(list(calls), runner.model), strict=True):
        module = None if node is None else module_of(node)
        yield Kernel(part, module, key[1], microseconds[key] / 1e6, calls[key], node)


def _find_source_nodes(kernels: Sequence[tuple[str, str]], model: ir.Model) -> list[ir.Node | None]:
    """Find the node that each kernel came from. `kernels` are (name, operator) in the order of their first run."""
    nodes = {node.name: node for node in model.graph.all_nodes() if node.name}
    # A kernel in ONNX Runtime's own memory layout is named after its output.
    by_output = {value.name: node for node in nodes.values() for value in node.outputs if value.name}
    found = [_find_node_by_name(name, nodes) or _find_node_by_name(name, by_output) for name, _ in kernels]
    ran = set(found)
    gone = [node for node in nodes.values() if node not in ran]
    # A nameless SkipLayerNormalization stands for a LayerNormalization that did not run, if the counts agree.
    for operator in {operator for (_, operator), node in zip(kernels, found, strict=True) if node is None}:
        places = [index for index, (_, other) in enumerate(kernels) if other == operator and found[index] is None]
        replaced = [node for node in gone if operator.endswith(node.op_type) and node.op_type not in ("Mul", "Add")]
        if len(places) == len(replaced):
            for index, node in zip(places, replaced, strict=True):
                found[index] = node
    return found


def _find_node_by_name(name: str, nodes: dict[str, ir.Node]) -> ir.Node | None:
    while name not in nodes and (shorter := _DECORATION.sub("", name, count=1)) != name:
        name = shorter
    return nodes.get(name)
