"""ONNX Runtime's own record of each kernel that it runs, traced back to the modules."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


class Profiler(Engine):
    """An engine that keeps its records in `folder`."""

    def __init__(self, bundle: Bundle, runtime_options: RuntimeOptions, folder: Path) -> None:
        super().__init__(bundle, runtime_options)
        self._folder = folder
        self._recording: dict[str, _Recording] = {}

    def runner(self, part: str) -> Runner:
        if part not in self._recording:
            prefix = self._folder / str(len(self._recording))
            self._recording[part] = _Recording(self.bundle[part], self.runtime_options, part, prefix)
        return self._recording[part]

    def forget(self) -> None:
        """Leave out what has run so far."""
        for runner in self._recording.values():
            runner.forgotten = runner.runs

    def finish(self) -> list[Kernel]:
        return [kernel for part, runner in self._recording.items() for kernel in _kernels(part, runner)]


class _Recording(Runner):
    def __init__(self, model: ir.Model, runtime_options: RuntimeOptions, part: str, prefix: Path) -> None:
        self._prefix, self.runs, self.forgotten = prefix, 0, 0
        super().__init__(model, runtime_options, part)

    def _options(self, runtime_options: RuntimeOptions) -> ort.SessionOptions:
        options = super()._options(runtime_options)
        options.enable_profiling, options.profile_file_prefix = True, str(self._prefix)
        return options

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.runs += 1
        return super().run(*args, **kwargs)

    def events(self) -> list[dict[str, Any]]:
        """Each is written when it ends, so a run follows its kernels, and a loop the kernels of its body."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        ends = [0, *(index for index, event in enumerate(events) if event["name"] == "model_run")]
        return [event for event in events[ends[self.forgotten] :] if event["name"].endswith(_SUFFIX)]


def _kernels(part: str, runner: _Recording) -> Iterator[Kernel]:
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
    for key, node in zip(calls, _nodes_behind(list(calls), runner.model), strict=True):
        yield Kernel(part, None if node is None else module_of(node), key[1], microseconds[key] / 1e6, calls[key])


def _nodes_behind(kernels: Sequence[tuple[str, str]], model: ir.Model) -> list[ir.Node | None]:
    """`kernels` are names with their operators, in the order in which they first ran."""
    nodes = {node.name: node for node in model.graph.all_nodes() if node.name}
    found = [_by_name(name, nodes) for name, _ in kernels]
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


def _by_name(name: str, nodes: dict[str, ir.Node]) -> ir.Node | None:
    while name not in nodes and (shorter := _DECORATION.sub("", name, count=1)) != name:
        name = shorter
    return nodes.get(name)
