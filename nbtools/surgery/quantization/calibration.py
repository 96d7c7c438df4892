"""How large each value of a model gets, on sample inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.graph.values import name_of
from nbtools.graph.weights import stored_tensors
from nbtools.runtime.probe import ProbingEngine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.quantization.float16_conversion import FLOAT, MASKED, is_float
from nbtools.surgery.task_hooks import find_task

Samples = list[str] | str | dict[str, Any] | None


@dataclass
class Ranges:
    """Of one part, by the values' names."""

    peaks: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    masks: set[str] = field(default_factory=set)

    def see(self, name: str, array: np.ndarray) -> None:
        if array.dtype != np.float32 or not array.size:
            return
        if not array.min() > MASKED:
            self.masks.add(name)
            array = array[array > MASKED]
        self.peaks[name] = max(self.peaks[name], float(array.max(initial=0)), -float(array.min(initial=0)))


def stored_ranges(bundle: Bundle) -> dict[str, Ranges]:
    ranges = {part: Ranges() for part in bundle}
    for part, model in bundle.items():
        for value, tensor in stored_tensors(model):
            if tensor.dtype == FLOAT:
                ranges[part].see(name_of(value), tensor.numpy())
    return ranges


def measure(bundle: Bundle, samples: Samples, ranges: Mapping[str, Ranges]) -> None:
    """Run the samples, and add what the graphs compute to `ranges`."""

    def is_watched(value: ir.Value) -> bool:
        node = value.producer()
        is_weight = node is not None and all(each is None or each.is_initializer() for each in node.inputs)
        return is_float(value) and not is_weight

    engine = ProbingEngine(
        bundle, RuntimeOptions(), is_watched, lambda part, name, array: ranges[part].see(name, array)
    )
    progress.report("measuring ranges")
    task = find_task(bundle)
    if isinstance(samples, dict):
        task.run(engine, samples)
    else:
        task.run_calibration(engine, [samples] if isinstance(samples, str) else samples)
