"""The test oracle: the outputs that the unpatched PyTorch model computes for each graph of a plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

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
    build_inputs,
    drop_padding,
)
from nbtools.conversion.precision import Arrays, in_float64, measure_rounding_error
from nbtools.conversion.source_location import track_modules
from nbtools.conversion.tracing.wrapper import FlatModel
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.patching import Patch, apply_patches
from nbtools.patching.inference import inference_mode

_PREFILL_ROWS, _PREFILL_LENGTH = 3, 7
_ENCODER_ROWS = 2


class Oracle:
    """Runs the unpatched model on dummy inputs.

    The KV cache and the encoder states among those inputs come from the model too. Random ones would be out of
    distribution, and amplify rounding errors.
    """

    def __init__(self, model: torch.nn.Module, plan: Plan) -> None:
        self.model = model
        self._plan = plan
        self._encodings: dict[int | None, dict[Port, np.ndarray]] = {}
        self._prefills: dict[str, dict[Port, np.ndarray]] = {}

    def run_case(self, part: PartPlan, case: Case) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return inputs for `part` at these sizes, and the outputs that it should give."""
        with self._enter_inference(f"The model itself cannot run at {case}."):
            inputs = self._build_inputs(part, case)
            return inputs, FlatModel(self.model, part).run(inputs)

    def find_unfaithful_patch(self, patches: Sequence[Patch], part: PartPlan, case: Case) -> Patch | None:
        """Find the first of `patches` that by itself changes what PyTorch computes at these sizes."""
        inputs, expected = self.run_case(part, case)
        for patch in patches:
            # A patch that only works together with another cannot be judged alone.
            with suppress(Error), self._enter_inference("It has a patch."), apply_patches([patch]):
                patched = FlatModel(self.model, part).run(inputs)
                for each in part.outputs:
                    if patched[each.name].shape != expected[each.name].shape:
                        return patch
                    ours, theirs = (drop_padding(side[each.name], each, part, case) for side in (patched, expected))
                    if absolute_errors(ours, theirs).max(initial=0) > compute_tolerance(theirs):
                        return patch
        return None

    def measure_rounding(self, part: PartPlan, case: Case, inputs: Arrays, expected: Arrays) -> dict[str, float]:
        """Measure each output's tolerance against a float64 pass. `expected` holds only the unpadded positions."""

        def run(model: torch.nn.Module) -> Arrays:
            outputs = FlatModel(model, part).run(in_float64(inputs))
            return {each.name: drop_padding(outputs[each.name], each, part, case) for each in part.outputs}

        with apply_patches(inference_mode(self.model)):
            return measure_rounding_error(self.model, run, expected)

    def compute_logits(self, **inputs: np.ndarray) -> np.ndarray:
        """Run one forward pass without a KV cache, and return its logits."""
        with self._enter_inference("This was one pass on dummy inputs, with no cache."), torch.no_grad():
            tensors = {name: torch.tensor(array) for name, array in inputs.items()}
            return np.asarray(self.model(**tensors, use_cache=False, return_dict=True).logits)

    def measure_last_rounding(self, inputs: Arrays) -> float:
        """Measure the tolerance of the last position's logits against a float64 pass."""

        def run(model: torch.nn.Module) -> Arrays:
            return {"logits": Oracle(model, self._plan).compute_logits(**in_float64(inputs))[:, -1]}

        return measure_rounding_error(self.model, run, {"logits": self.compute_logits(**inputs)[:, -1]}).get(
            "logits", 0.0
        )

    @contextmanager
    def _enter_inference(self, advice: str) -> Iterator[None]:
        with apply_patches(inference_mode(self.model)), track_modules(self.model, "running PyTorch", advice):
            yield

    def _build_inputs(self, part: PartPlan, case: Case) -> dict[str, np.ndarray]:
        inputs = build_inputs(part, case)
        past = case.sizes.get(PAST, 0)
        if part.draw:
            return inputs
        for each in part.inputs:
            if (port := each.port) is None:
                continue
            if port.role in (Role.ENCODED, Role.CROSS):
                inputs[each.name] = _tile(self._encode(case)[port], case.size(BATCH), 0)
            elif port.role == Role.PAST and past:
                if port.entry == "recurrent" and part.prefill_ignores_state and case.size(LENGTH) > 1:
                    continue
                entry = self._prefill(part, case)[Port(Role.PRESENT, port.layer, port.entry)]
                for index, axis in each.dynamic_axes.items():
                    entry = _tile(entry, case.size(axis), index)
                if port.entry_kind == "compressed":
                    # Copies of one key would tie in an indexer's top k, and then either choice is right.
                    entry = entry * np.random.default_rng(0).uniform(0.5, 1.5, entry.shape).astype(entry.dtype)
                inputs[each.name] = entry
        return inputs

    def _prefill(self, part: PartPlan, case: Case) -> dict[Port, np.ndarray]:
        """Return the state after one short prefill, from which the cache of every test case is tiled."""
        if part.name not in self._prefills:
            length = min(_PREFILL_LENGTH, part.longest.get(TOTAL, _PREFILL_LENGTH))
            self._prefills[part.name] = self._compute_outputs(
                part, Case({**case.sizes, BATCH: _PREFILL_ROWS, LENGTH: length, PAST: 0})
            )
        return self._prefills[part.name]

    def _compute_outputs(self, part: PartPlan, case: Case) -> dict[Port, np.ndarray]:
        outputs = FlatModel(self.model, part).run(self._build_inputs(part, case))
        return {each.port: outputs[each.name] for each in part.outputs if each.port}

    def _encode(self, case: Case) -> dict[Port, np.ndarray]:
        """Return the outputs of the graphs before the decoder, for an encoder input of this case's length."""
        length = case.sizes.get(SOURCE_LENGTH)
        if length not in self._encodings:
            few = Case({BATCH: _ENCODER_ROWS, **({SOURCE_LENGTH: length} if length else {})})
            made = self._encodings[length] = {}
            for part in self._plan.parts[:-1]:
                made.update(self._compute_outputs(part, few))
        return self._encodings[length]


def _tile(array: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Repeat or cut `array` along `axis` until it has `size` entries there."""
    return array.take(np.arange(size) % array.shape[axis], axis)
