"""Find the layers that dynamic int8 quantization would harm, from the graph and from measured activations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import without_indices
from nbtools.graph.values import name_of
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.probe import ProbingEngine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.parameters import Calibration
from nbtools.surgery.quantization.selection import get_module_label
from nbtools.surgery.quantization.weight_uses import PackedWeights, SharedWeight, WeightUse, list_shared_weights
from nbtools.surgery.task_hooks import find_task

MAX_ERROR = 0.03
"""The relative error that int8 may cause in a layer's output. Without outliers it causes about half of that."""

# A last layer that widens this much writes logits over a vocabulary.
_LOGITS_WIDENING = 4
# The error is estimated on some rows of each activation, and some columns of each weight.
_ROWS_PER_RUN = 16
_ROWS_AT_ONCE = 256
_COLUMNS = 256
_MAX_LISTED_MODULES = 4


@dataclass(frozen=True)
class SensitiveLayers:
    """The modules to give a higher precision, and the notes that say why."""

    modules: list[str]
    notes: list[str]


def find_sensitive_layers(
    bundle: Bundle, examples: Calibration, per_channel: bool, reduce_range: bool
) -> SensitiveLayers:
    """Simulate int8 in each layer on `examples` or the built-in samples.

    A layer whose input cannot be measured counts as sensitive.
    """
    weight_steps = 63 if reduce_range else 127
    weights = list_shared_weights(bundle, PackedWeights(), lambda _: True)
    last = {node for model in bundle.values() for node in _find_last_products(model.graph, weights)}
    # The softmax ignores what all logits have in common, which is most of their size and hides their error.
    heads = [each for each in weights if any(_writes_logits(use, last) for _, use in each.products)]
    errors = {each.use.node: _LayerError(each, weight_steps, per_channel) for each in weights if each not in heads}
    source, obstacle = "", "they lie inside a loop or a branch, or no sample reached them"
    try:
        if errors or examples is not None:
            calibration = find_task(bundle).prepare_calibration(bundle, examples)
            _measure(bundle, calibration, list(errors.values()))
            source = calibration.description
    except Error as error:
        if examples is not None:
            raise
        obstacle = f"the built-in samples do not run ({str(error).rstrip('.')}), and calibration= gives no others"
        errors = {node: _LayerError(each.weight, weight_steps, per_channel) for node, each in errors.items()}
    measured = {node: each.compute() for node, each in errors.items() if each.rows}
    harmed = [errors[node].weight for node in sorted(measured, key=measured.__getitem__, reverse=True)]
    harmed = [each for each in harmed if measured[each.use.node] > MAX_ERROR]
    unmeasured = [each.weight for each in errors.values() if not each.rows]
    notes = []
    if heads:
        notes.append(f"Blockwise, since the logits magnify any error: {_join_modules(heads)}.")
    if harmed:
        notes.append(
            f"Blockwise, since int8 moves their outputs by over {MAX_ERROR:.0%} (up to {max(measured.values()):.0%}) "
            f"on {source}: {len(harmed)} of {format_count(len(weights), 'layer')}, in {_join_modules(harmed)}."
        )
    if unmeasured:
        notes.append(f"Blockwise, since they could not be measured: {_join_modules(unmeasured)}. Cause: {obstacle}.")
    if notes:
        notes.append("For plain int8 in every layer, pass exclude=[].")
    elif measured:
        notes.append(f"No layer was spared: on {source}, int8 moves no output by over {MAX_ERROR:.0%}.")
    return SensitiveLayers(_list_modules([*heads, *harmed, *unmeasured]), notes)


class _LayerError:
    """The root mean square, over the rows of a layer's output, of the relative error that int8 causes in each.

    Each row counts the same, since a first token's outliers would otherwise hide what they do to all the others.
    """

    def __init__(self, weight: SharedWeight, weight_steps: int, per_channel: bool) -> None:
        self.weight = weight
        self.rows = 0
        self._weight_steps, self._per_channel = weight_steps, per_channel
        self._sum = 0.0
        self._waiting: list[np.ndarray] = []

    def observe(self, activations: np.ndarray) -> None:
        if not activations.size:
            return
        rows = activations.reshape(-1, activations.shape[-1])
        picked = rows[np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_PER_RUN)).astype(int)].astype(np.float32)
        # As in DynamicQuantizeLinear, the range includes zero.
        with np.errstate(all="ignore"):
            step = (float(activations.max(initial=0)) - float(activations.min(initial=0))) / 255
            self._waiting.append(np.stack([picked, _round_to(picked, step)]))
        self.rows += len(picked)
        if len(self._waiting) * _ROWS_PER_RUN >= _ROWS_AT_ONCE:
            self.compute()

    def compute(self) -> float:
        if self._waiting:
            (exact, rounded), self._waiting = np.concatenate(self._waiting, axis=1), []
            matrix = self.weight.use.matrix
            columns = matrix[:, :: max(1, matrix.shape[1] // _COLUMNS)].astype(np.float32)
            peaks = np.abs(columns).max(axis=0) if self._per_channel else max(matrix.max(), -matrix.min())
            with np.errstate(all="ignore"):
                expected = exact @ columns
                error = np.square(rounded @ _round_to(columns, peaks / self._weight_steps) - expected).sum(axis=1)
                relative = np.where(error == 0, 0, error / np.square(expected).sum(axis=1))
            self._sum += float(np.fmin(relative, 1).sum())
        return float(np.sqrt(self._sum / self.rows))


def _round_to(array: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    steps = np.where(step > 0, step, 1).astype(np.float32)
    return np.asarray(np.rint(array / steps) * steps)


def _measure(bundle: Bundle, calibration: CalibrationSet, errors: Sequence[_LayerError]) -> None:
    readers: dict[tuple[str, str], list[_LayerError]] = {}
    operands = set()
    for error in errors:
        for part, use in error.weight.products:
            assert use.operand is not None
            operands.add(use.operand)
            readers.setdefault((part, name_of(use.operand)), []).append(error)

    def listen(part: str, name: str, activations: np.ndarray) -> None:
        for error in readers.get((part, name), ()):
            error.observe(activations)

    calibration.run(ProbingEngine(bundle, RuntimeOptions(packs_weights=False), operands.__contains__, listen))


def _find_last_products(graph: ir.Graph, weights: Sequence[SharedWeight]) -> Iterator[ir.Node]:
    """Yield the products whose result reaches no other product with a weight."""
    products = {use.node for each in weights for _, use in each.products}
    feeds_a_product: set[ir.Node] = set()
    for node in reversed(graph):
        if any(each in products or each in feeds_a_product for each in node.successors()):
            feeds_a_product.add(node)
        elif node in products:
            yield node


def _writes_logits(use: WeightUse, last: set[ir.Node]) -> bool:
    inputs, outputs = use.matrix.shape
    return use.node in last and outputs >= _LOGITS_WIDENING * inputs


def _list_modules(weights: Sequence[SharedWeight]) -> list[str]:
    return list(dict.fromkeys(get_module_label(use.node) for each in weights for _, use in each.products))


def _join_modules(weights: Sequence[SharedWeight]) -> str:
    names = _list_modules(weights)
    if len(names) > _MAX_LISTED_MODULES:
        names = list(dict.fromkeys(map(without_indices, names)))
    more = len(names) - _MAX_LISTED_MODULES
    return ", ".join(names[:_MAX_LISTED_MODULES]) + (f" and {more} more" if more > 0 else "")
