"""Calibration for float16 conversion: the largest magnitude of each weight, and of each activation on sample inputs."""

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
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.engine import low_memory_options
from nbtools.runtime.probe import ProbingEngine
from nbtools.surgery.builder import FLOAT
from nbtools.surgery.quantization.float16_conversion import MASK_THRESHOLD, is_float
from nbtools.surgery.task_hooks import find_task

Samples = list[str] | str | dict[str, Any] | None


@dataclass
class ValueRanges:
    """The ranges of one graph's float32 values.

    Attributes:
        abs_max: The largest magnitude by value name, not counting the mask value of an attention mask.
        masks: The names of the values that held that mask value.
    """

    abs_max: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    masks: set[str] = field(default_factory=set)

    def observe(self, name: str, array: np.ndarray) -> None:
        """Widen the range of `name` to cover `array`."""
        if array.dtype != np.float32 or not array.size:
            return
        if not array.min() > MASK_THRESHOLD:
            self.masks.add(name)
            array = array[array > MASK_THRESHOLD]
        self.abs_max[name] = max(self.abs_max[name], float(array.max(initial=0)), -float(array.min(initial=0)))


def measure_weights(bundle: Bundle) -> dict[str, ValueRanges]:
    """Return the ranges of each graph's weights and constants."""
    ranges = {part: ValueRanges() for part in bundle}
    for part, model in bundle.items():
        for value, tensor in stored_tensors(model):
            if tensor.dtype == FLOAT:
                ranges[part].observe(name_of(value), tensor.numpy())
    return ranges


def measure_activations(bundle: Bundle, samples: Samples | CalibrationSet, ranges: Mapping[str, ValueRanges]) -> None:
    """Run the model on the samples, and add the activations to `ranges`."""

    def is_activation(value: ir.Value) -> bool:
        node = value.producer()
        is_computed = node is not None and not all(each is None or each.is_initializer() for each in node.inputs)
        return is_float(value) and is_computed

    engine = ProbingEngine(
        bundle, low_memory_options(bundle), is_activation, lambda part, name, array: ranges[part].observe(name, array)
    )
    progress.report("measuring ranges")
    task = find_task(bundle)
    if isinstance(samples, CalibrationSet):
        samples.run(engine)
    elif isinstance(samples, dict):
        task.run(engine, samples)
    else:
        task.run_range_samples(engine, [samples] if isinstance(samples, str) else samples)
