"""The `fuse_activations` surgery, which recognises a GELU or SiLU by evaluating it on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.values import scalar_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import MICROSOFT, Draft

Curve = Callable[..., np.ndarray]

_CURVES: dict[str, Curve] = {
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_ARITHMETIC: dict[str, Curve] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
}
_GRID = np.linspace(-8, 8, 161)
_MAX_CANDIDATES = 8


@dataclass(frozen=True)
class _ActivationKernel:
    """A fused operator, with the values that it gives on the grid."""

    op_type: str
    values: np.ndarray
    attributes: dict[str, Any] = field(default_factory=dict)


_KERNELS = (
    _ActivationKernel("FastGelu", _GRID / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_GRID + 0.044715 * _GRID**3)))),
    _ActivationKernel("Gelu", _GRID / 2 * (1 + _CURVES["Erf"](_GRID / math.sqrt(2)))),
    _ActivationKernel("QuickGelu", _GRID * _CURVES["Sigmoid"](_GRID), {"alpha": 1.0}),
    _ActivationKernel("QuickGelu", _GRID * _CURVES["Sigmoid"](1.702 * _GRID), {"alpha": 1.702}),
)


@define
def fuse_activations(draft: Draft) -> None:
    """Replace each spelled-out GELU or SiLU with one ONNX Runtime kernel.

    GPT-2 writes its GELU as eight small operators, and each one reads and writes the widest tensor of the block.
    `FastGelu` does it in one pass. The exact GELU becomes `Gelu`, and SiLU becomes `QuickGelu` with an alpha of 1.
    Models spell these in many ways, so a formula is recognised by the curve that it draws.
    """
    for node in draft.nodes("Gelu", "FastGelu", "QuickGelu"):
        draft.skip(node, f"it is already a single {node.op_type} node")
    for core in draft.nodes(*_CURVES):
        if not (found := _match_activation(core)):
            draft.skip(core, f"its {core.op_type} is not part of a GELU or SiLU")
            continue
        x, y, kernel = found
        if y.dtype == ir.DataType.DOUBLE:
            draft.skip(core, f"ONNX Runtime has no float64 {kernel.op_type}")
            continue
        draft.replace(y, draft.builder.op(kernel.op_type, x, at=core, domain=MICROSOFT, **kernel.attributes))
        draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no Tanh, Erf or Sigmoid, so no GELU or SiLU is spelled out in it")


def _match_activation(core: ir.Node) -> tuple[ir.Value, ir.Value, _ActivationKernel] | None:
    """Find the input, the output and the kernel of the activation that `core` is part of."""
    for x in _find_candidate_inputs(core):
        curves = _evaluate_on_grid(x)
        for y, values in curves.items():
            for kernel in _KERNELS:
                # The tolerance covers constants rounded to float32, and is 200 times below the gap between two GELUs.
                if core.outputs[0] in curves and np.allclose(values, kernel.values, rtol=0, atol=2e-6):
                    return x, y, kernel
    return None


def _find_candidate_inputs(core: ir.Node) -> list[ir.Value]:
    """List the values from which plain arithmetic leads to `core`, nearest first."""
    found = [value for value in core.inputs if value is not None]
    for value in found:
        producer = value.producer()
        if producer and producer.op_type in _ARITHMETIC and len(found) <= _MAX_CANDIDATES:
            found += [each for each in producer.inputs if each and scalar_of(each) is None and each not in found]
    return found


def _evaluate_on_grid(x: ir.Value) -> dict[ir.Value, np.ndarray]:
    """Evaluate every value that depends only on `x` and scalars, with the grid as `x`."""
    curves, waiting = {x: _GRID}, list(x.consumers())
    while waiting:
        node = waiting.pop()
        function = None if node.domain else _CURVES.get(node.op_type) or _ARITHMETIC.get(node.op_type)
        if function is None or node.outputs[0] in curves:
            continue
        operands = [curves[value] if value in curves else scalar_of(value) for value in node.inputs]
        if all(operand is not None for operand in operands):
            with np.errstate(all="ignore"):
                curves[node.outputs[0]] = function(*operands)
            waiting += node.outputs[0].consumers()
    return curves
