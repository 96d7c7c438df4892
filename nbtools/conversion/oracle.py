"""What the unpatched PyTorch model computes for a part."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbtools.bundle.roles import Port, Role
from nbtools.conversion.plan import BATCH, LENGTH, PAST, SOURCE_LENGTH, Case, PartPlan, Plan
from nbtools.conversion.precision import Arrays, in_float64, measured_rounding
from nbtools.conversion.samples import at_real_tokens, sample
from nbtools.conversion.whereabouts import following
from nbtools.conversion.wrapper import FlatModel
from nbtools.patching import applied
from nbtools.patching.inference import inference_mode

_LONGEST_FILL = 16
_DISTINCT_SOURCES = 2


class Oracle:
    """Caches and encoder states come from the model too. Random ones would upset it, and magnify rounding."""

    def __init__(self, model: Any, plan: Plan) -> None:
        self._model = model
        self._plan = plan
        self._encodings: dict[int | None, dict[Port, np.ndarray]] = {}

    def answer(self, part: PartPlan, case: Case) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Inputs for `part` at these sizes, and the outputs that it should give."""
        with self._running(f"The model itself cannot run at {case}."):
            inputs = self._inputs(part, case)
            return inputs, FlatModel(self._model, part).run(inputs)

    def rounding(self, part: PartPlan, case: Case, inputs: Arrays, expected: Arrays) -> dict[str, float]:
        """What this model's own rounding explains in `expected`, which holds the real positions alone."""

        def run(model: Any) -> Arrays:
            outputs = FlatModel(model, part).run(in_float64(inputs))
            return {each.name: at_real_tokens(outputs[each.name], each, part, case) for each in part.outputs}

        with applied(inference_mode(self._model)):
            return measured_rounding(self._model, run, expected)

    def logits(self, **inputs: np.ndarray) -> np.ndarray:
        with self._running("Mend the model first."), torch.no_grad():
            tensors = {name: torch.tensor(array) for name, array in inputs.items()}
            return np.asarray(self._model(**tensors, use_cache=False, return_dict=True).logits)

    @contextmanager
    def _running(self, advice: str) -> Iterator[None]:
        with applied(inference_mode(self._model)), following(self._model, "running PyTorch", advice):
            yield

    def _inputs(self, part: PartPlan, case: Case) -> dict[str, np.ndarray]:
        inputs, past = sample(part, case), case.sizes.get(PAST, 0)
        if part.draw:
            return inputs
        present = self._outputs(part, Case({**case.sizes, LENGTH: min(past, _LONGEST_FILL), PAST: 0})) if past else {}
        for each in part.inputs:
            if (port := each.port) is None:
                continue
            if port.role in (Role.ENCODED, Role.CROSS):
                inputs[each.name] = _repeated(self._encoding(case)[port], case.size(BATCH), 0)
            elif port.role == Role.PAST and past:
                inputs[each.name] = _repeated(present[Port(Role.PRESENT, port.layer, port.entry)], past, 2)
        return inputs

    def _outputs(self, part: PartPlan, case: Case) -> dict[Port, np.ndarray]:
        outputs = FlatModel(self._model, part).run(self._inputs(part, case))
        return {each.port: outputs[each.name] for each in part.outputs if each.port}

    def _encoding(self, case: Case) -> dict[Port, np.ndarray]:
        """What the parts before the decoder make of a source of this length."""
        length = case.sizes.get(SOURCE_LENGTH)
        if length not in self._encodings:
            few = Case({BATCH: _DISTINCT_SOURCES, **({SOURCE_LENGTH: length} if length else {})})
            made = self._encodings[length] = {}
            for part in self._plan.parts[:-1]:
                made.update(self._outputs(part, few))
        return self._encodings[length]


def _repeated(array: np.ndarray, size: int, axis: int) -> np.ndarray:
    return array.take(np.arange(size) % array.shape[axis], axis)
