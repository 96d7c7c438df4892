"""What the unpatched PyTorch model computes for a part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.conversion.plan import (
    BATCH,
    LENGTH,
    PAST,
    SOURCE_LENGTH,
    TOTAL,
    Case,
    PartPlan,
    Plan,
    at_real_tokens,
    sample,
)
from nbtools.conversion.precision import Arrays, in_float64, measured_rounding
from nbtools.conversion.source_location import following
from nbtools.conversion.tracing.wrapper import FlatModel
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.patching import Patch, apply_patches
from nbtools.patching.inference import inference_mode

_FILL_ROWS, _FILL_LENGTH = 3, 7
_DISTINCT_SOURCES = 2


class Oracle:
    """Caches and encoder states come from the model too. Random ones would upset it, and magnify rounding."""

    def __init__(self, model: Any, plan: Plan) -> None:
        self.model = model
        self._plan = plan
        self._encodings: dict[int | None, dict[Port, np.ndarray]] = {}
        self._fills: dict[str, dict[Port, np.ndarray]] = {}

    def answer(self, part: PartPlan, case: Case) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Inputs for `part` at these sizes, and the outputs that it should give."""
        with self._running(f"The model itself cannot run at {case}."):
            inputs = self._inputs(part, case)
            return inputs, FlatModel(self.model, part).run(inputs)

    def find_unfaithful_patch(self, patches: Sequence[Patch], part: PartPlan, case: Case) -> Patch | None:
        """The first of `patches` that by itself changes what PyTorch computes at these sizes."""
        inputs, expected = self.answer(part, case)
        for patch in patches:
            # A patch that only works together with another cannot be judged alone.
            with suppress(Error), self._running("It has a patch."), apply_patches([patch]):
                patched = FlatModel(self.model, part).run(inputs)
                for each in part.outputs:
                    if patched[each.name].shape != expected[each.name].shape:
                        return patch
                    ours, theirs = (at_real_tokens(side[each.name], each, part, case) for side in (patched, expected))
                    if absolute_errors(ours, theirs).max(initial=0) > compute_tolerance(theirs):
                        return patch
        return None

    def rounding(self, part: PartPlan, case: Case, inputs: Arrays, expected: Arrays) -> dict[str, float]:
        """What this model's own rounding explains in `expected`, which holds the real positions alone."""

        def run(model: Any) -> Arrays:
            outputs = FlatModel(model, part).run(in_float64(inputs))
            return {each.name: at_real_tokens(outputs[each.name], each, part, case) for each in part.outputs}

        with apply_patches(inference_mode(self.model)):
            return measured_rounding(self.model, run, expected)

    def logits(self, **inputs: np.ndarray) -> np.ndarray:
        with self._running("Mend the model first."), torch.no_grad():
            tensors = {name: torch.tensor(array) for name, array in inputs.items()}
            return np.asarray(self.model(**tensors, use_cache=False, return_dict=True).logits)

    def measure_last_rounding(self, inputs: Arrays) -> float:
        """What this model's own rounding explains in the last logits of one pass."""

        def run(model: Any) -> Arrays:
            return {"logits": Oracle(model, self._plan).logits(**in_float64(inputs))[:, -1]}

        return measured_rounding(self.model, run, {"logits": self.logits(**inputs)[:, -1]}).get("logits", 0.0)

    @contextmanager
    def _running(self, advice: str) -> Iterator[None]:
        with apply_patches(inference_mode(self.model)), following(self.model, "running PyTorch", advice):
            yield

    def _inputs(self, part: PartPlan, case: Case) -> dict[str, np.ndarray]:
        inputs, past = sample(part, case), case.sizes.get(PAST, 0)
        if part.draw:
            return inputs
        for each in part.inputs:
            if (port := each.port) is None:
                continue
            if port.role in (Role.ENCODED, Role.CROSS):
                inputs[each.name] = _repeated(self._encoding(case)[port], case.size(BATCH), 0)
            elif port.role == Role.PAST and past:
                entry = self._fill(part, case)[Port(Role.PRESENT, port.layer, port.entry)]
                inputs[each.name] = _repeated(_repeated(entry, case.size(BATCH), 0), past, 2)
        return inputs

    def _fill(self, part: PartPlan, case: Case) -> dict[Port, np.ndarray]:
        """The keys and values of one short pass, from which the KV cache of every case is tiled."""
        if part.name not in self._fills:
            length = min(_FILL_LENGTH, part.longest.get(TOTAL, _FILL_LENGTH))
            self._fills[part.name] = self._outputs(
                part, Case({**case.sizes, BATCH: _FILL_ROWS, LENGTH: length, PAST: 0})
            )
        return self._fills[part.name]

    def _outputs(self, part: PartPlan, case: Case) -> dict[Port, np.ndarray]:
        outputs = FlatModel(self.model, part).run(self._inputs(part, case))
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
