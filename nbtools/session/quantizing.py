"""`s.quantize`: choose the method, and the data on which its search ranks the modules and checks the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.arguments import to_python, validate_max_kl
from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes, format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.values import constant_of
from nbtools.graph.weights import weight_bytes
from nbtools.parity.measurements import BUDGETS
from nbtools.parity.sensitivity.budget_search import Budget, BudgetSearch
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, HeldOutCheck
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.engine import Engine, restore_names
from nbtools.session.step import Step
from nbtools.session.workspace import Workspace
from nbtools.surgery import quantize_static, quantize_weights
from nbtools.surgery.definition import Surgery
from nbtools.surgery.parameters import Examples, read_calibration
from nbtools.surgery.perform import perform
from nbtools.surgery.quantization.reuse import prepare_data, reusing_results
from nbtools.surgery.quantization.weight_uses import list_weight_uses
from nbtools.tasks.task import Task

# Blocks of 16 cost a twelfth more than blocks of 32 and take off a quarter of the error, which no 8-bit module matches.
_BLOCK_SIZES = (16, 32, 128)
# `quantize_weights` leaves convolutions in float32. From this share of the weights on, int8 for all is smaller.
_MIN_CONVOLUTION_SHARE = 0.15
# The ranking runs once for each module, so it gets few inputs: tokens, bytes of features, and examples.
_RANKING_LIMITS = 384, 4_000_000, 32
_RANKING_WINDOW = 128
_HELD_OUT_LIMITS = 1280, 20_000_000, 256
_HELD_OUT_WINDOW = 512
# A model of one pass gives one result for each text, however long.
_MIN_TEXTS = 8


def quantize_to_budget(workspace: Workspace, bundle: Bundle, max_kl: Any, max_bytes: Any, calibration: Any) -> Step:
    """Search for the step that `Session.quantize` applies."""
    budget = Budget(None if max_kl is None else validate_max_kl(max_kl), _validate_max_bytes(max_bytes))
    examples = read_calibration(calibration)
    task, before = workspace.task_of(bundle), restore_names(bundle.inside)
    options = workspace.engines.for_checking(before).runtime_options
    single_file = bundle if bundle.search else None
    with progress.task("Quantizing"), reusing_results():
        if examples is not None:
            # Data that does not fit is refused before any other work.
            prepare_data(before, examples)
        is_static = _needs_static_quantization(before, examples)
        block_sizes = () if is_static else _list_block_sizes(single_file or before, budget)
        data = prepare_data(before, examples)
        used, held_out = data.split() if data else (None, None)
        engine = Engine(before, options)
        sets, checked_on = _build_held_out(task, engine, held_out, examples is not None, budget.max_bytes is None)
        check = HeldOutCheck(engine, sets)
        del engine
        if budget.max_kl is None and budget.max_bytes is None:
            budget = Budget(BUDGETS[check.measure], None)

        def build_ranking_set() -> EvaluationSet:
            inputs = list(_take_examples(used, _RANKING_LIMITS, _RANKING_WINDOW)) if used else None
            return task.build_evaluation_set(Engine(before, options), inputs, is_held_out=False)

        given: dict[str, Any] = {"calibration": examples, "hold_out": True}
        candidates = [quantize_weights(bits=4, block_size=size, method="gptq", **given) for size in block_sizes]
        if is_static:
            candidates = [quantize_static(**given)]
            if budget.max_bytes and not budget.fits(smallest := _count_bytes(candidates[0], single_file or before)):
                raise _too_small_error(budget.max_bytes, smallest)
        search = BudgetSearch(before, single_file, options, budget, build_ranking_set, check, checked_on)
        found = search.run(candidates, None if is_static else quantize_weights(bits=8))
        return Step(found.surgery, bundle, workspace, found)


def _validate_max_bytes(given: Any) -> float | None:
    size = to_python(given)
    if size is not None and (isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < np.inf):
        raise Error(f"max_bytes must be a number of bytes above 0, such as 105e6, not {size!r:.40}.")
    return None if size is None else float(size)


def _needs_static_quantization(bundle: Bundle, examples: Examples | None) -> bool:
    """Whether the model is so much a CNN that its convolutions have to shrink too."""
    nodes = (node for model in bundle.values() for node in model.graph if node.op_type in ("Conv", "ConvTranspose"))
    kernels = (constant_of(node.inputs[1]) for node in nodes)
    share = sum(each.nbytes for each in kernels if each is not None) / max(weight_bytes(bundle), 1)
    if examples is None and share > 0.5:
        raise Error(
            "This model's weights are mostly convolutions, whose int8 ranges have to be measured on real inputs. "
            "Pass calibration=, with some dozens of examples or the path of a folder of them."
        )
    if share < _MIN_CONVOLUTION_SHARE and next(list_weight_uses(bundle), None) is None:
        raise Error("This model has no float matrix or convolution to quantize. If a step quantized it, undo that.")
    return examples is not None and share >= _MIN_CONVOLUTION_SHARE


def _list_block_sizes(bundle: Bundle, budget: Budget) -> Sequence[int]:
    """List the block sizes to try, from the finest that fits. Plain rounding gives the size, before any calibration."""
    if budget.max_bytes is None:
        return _BLOCK_SIZES
    sizes = []
    for index, block_size in enumerate(_BLOCK_SIZES):
        sizes.append(_count_bytes(quantize_weights(bits=4, block_size=block_size), bundle))
        if budget.fits(sizes[-1]):
            return _BLOCK_SIZES[index:]
    raise _too_small_error(budget.max_bytes, min(sizes))


def _count_bytes(surgery: Surgery, bundle: Bundle) -> int:
    return weight_bytes(perform(surgery, bundle).bundle)


def _too_small_error(max_bytes: float, smallest: int) -> Error:
    return Error(
        f"The budget of {format_bytes(max_bytes)} cannot be met: the smallest model has {format_bytes(smallest)} of "
        f"weights. Raise max_bytes to {smallest:,}. The session is unchanged."
    )


def _build_held_out(
    task: Task, engine: Engine, data: CalibrationSet | None, is_users: bool, adds_built_in: bool
) -> tuple[list[EvaluationSet], str]:
    """Build the sets that check a result, and describe them.

    A budget of error also has to hold on built-in text, or a default `s.parity()` would contradict the step.
    """
    sets, words = [], []
    if data is not None:
        sets.append(task.build_evaluation_set(engine, list(_take_examples(data, _HELD_OUT_LIMITS, _HELD_OUT_WINDOW))))
        words.append("your data" if is_users else "the model's own text")
    if data is None or (adds_built_in and task.input_kind == "text"):
        sets.append(task.build_evaluation_set(engine, None))
        words.append({"text": "built-in text", None: "dummy inputs"}.get(task.input_kind, "built-in samples"))
    counts = (format_count(sum(each.counts), f"held-out {each.unit}") for each in sets)
    described = " and ".join(f"{count} of {source}" for count, source in zip(counts, words, strict=True))
    return sets, f"the worse of {described}" if len(sets) > 1 else described


def _take_examples(data: CalibrationSet, limits: tuple[int, int, int], window: int) -> Iterator[Mapping[str, Any]]:
    """Draw inputs from all over `data`, the same on every call, until one of the limits is reached."""
    max_tokens, max_bytes, max_count = limits
    tokens = nbytes = 0
    for count, index in enumerate(np.random.default_rng(0).permutation(len(data.inputs))[:max_count], 1):
        arrays = data.inputs[index]
        is_prompt = arrays.keys() == {"input_ids"}
        yield (arrays := {"input_ids": arrays["input_ids"][:, :window]} if is_prompt else arrays)
        tokens += np.size(arrays.get("input_ids", ()))
        nbytes += sum(each.nbytes for each in arrays.values() if isinstance(each, np.ndarray))
        if nbytes >= max_bytes or (tokens >= max_tokens and (is_prompt or count >= _MIN_TEXTS)):
            return
