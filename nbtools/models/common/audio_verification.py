"""The last check of a text-to-audio export: `generate` on the graphs against the model's own `generate`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.conversion.plan import BATCH, SOURCE_LENGTH, Case
from nbtools.conversion.precision import measure_rounding_error
from nbtools.conversion.quiet import quiet
from nbtools.conversion.verification.checks import FOR_A_FEW_RUNS, Verification
from nbtools.conversion.verification.generation import NEW_TOKENS, CannotCompare, blame_own_generate
from nbtools.conversion.verification.lockstep import Divergence, largest_error
from nbtools.data.cases import build_mask
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import compute_tolerance, needs_float64_check
from nbtools.generation.configs import Configs
from nbtools.runtime.audio import get_max_positions
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ROWS, _TEXT_LENGTH = 2, 5


@quiet("transformers")
def verify_audio_generation(
    model: PreTrainedModel,
    bundle: Bundle,
    steps: int,
    compare: Callable[[PreTrainedModel, Engine, Configs, Arrays, Case], Verification],
) -> Verification:
    """Let `compare` generate `steps` steps from a random padded text on both sides, and explain any divergence."""
    spec = bundle.forward_spec
    vocab_size = int(spec.inputs["input_ids"].span[1]) + 1
    token_ids = np.random.default_rng(0).integers(0, vocab_size, (_ROWS, _TEXT_LENGTH))
    text = {"input_ids": token_ids, "attention_mask": build_mask(_ROWS, _TEXT_LENGTH, "right", shortest=2)}
    steps = min(steps, get_max_positions(spec) or steps)
    case = Case({BATCH: _ROWS, SOURCE_LENGTH: _TEXT_LENGTH, NEW_TOKENS: steps}, padded=True)
    try:
        return compare(model, Engine(bundle, FOR_A_FEW_RUNS), Configs(bundle.assets), text, case)
    except CannotCompare as reason:
        return Verification((), (str(reason),))
    except Divergence as divergence:
        raise blame_own_generate(model, f"at {case}, {divergence}") from None


def compare_output(
    name: str, actual: np.ndarray, expected: Arrays, model: PreTrainedModel, run: Callable[[PreTrainedModel], Arrays]
) -> tuple[float, float]:
    """Return the error of the output `name` and its tolerance, or raise a `Divergence` if the error is larger.

    `run` computes `expected` from a model. In a close call it runs again, to measure PyTorch's own rounding error.
    """
    error, tolerance = largest_error(actual, expected[name]), compute_tolerance(expected[name])
    if needs_float64_check(error, tolerance):
        tolerance = max(tolerance, measure_rounding_error(model, run, expected).get(name, 0))
    if not error <= tolerance:
        raise Divergence(f"the {name} is off by {error:.2g}, with a tolerance of {tolerance:.2g}")
    return error, tolerance
