"""Rewrite rules that fuse a norm's arithmetic into one node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from nbtools.graph.values import constant_of, dims_of, scalar_of

_LAYER_NORM = "LayerNormalization"

Guard = Callable[[ir.Node, ir.Value, ir.Value], bool]


def apply_norm_rules(model: ir.Model, guards: Mapping[str, Guard | None]) -> None:
    """Fuse the spelled-out layer norms and RMS norms of `model`, in place.

    `guards` has an entry for each of the two operators. One that the opset lacks is valid only once it has been fused
    again, with a residual add, and its guard tells from the norm's last node, input and scale whether it will be.
    """
    norms = [_NormRule.rule(op_type, first, guard) for op_type, guard in guards.items() for first in (False, True)]
    pattern.RewriteRuleSet([*norms, _BiasRule.rule()]).apply_to_model(model)


class _NormRule(pattern.RewriteRuleClassBase):
    """Matches `scale * x / sqrt(mean(x ** 2) + epsilon)`. A layer norm first subtracts the mean from `x`."""

    def __init__(self, op_type: str, scale_first: bool, guard: Guard | None) -> None:
        super().__init__(op_type)
        self._op_type = op_type
        self._scale_first = scale_first
        self._guard = guard

    def pattern(self, op: Any, x: Any, scale: Any, epsilon: Any) -> Any:
        if self._op_type == _LAYER_NORM:
            x = op.Sub(x, op.ReduceMean(x, _allow_other_inputs=True, _check=_is_over_last_axis))
        square = pattern.OrValue([op.Pow(x, 2), op.Mul(x, x)])
        variance = op.Add(op.ReduceMean(square, _allow_other_inputs=True, _check=_is_over_last_axis), epsilon)
        deviation = op.Sqrt(variance)
        inverse = pattern.OrValue([op.Reciprocal(deviation), op.Div(1, deviation), op.Pow(variance, -0.5)])
        normalized = pattern.OrValue([op.Div(x, deviation), op.Mul(x, inverse)])
        return op.Mul(scale, normalized) if self._scale_first else op.Mul(normalized, scale)

    def check(self, context: Any, x: ir.Value, scale: ir.Value, epsilon: ir.Value, **_: Any) -> bool:
        if scalar_of(epsilon) is None or not _is_per_channel(scale):
            return False
        # The RMS pattern also matches the second half of a layer norm that stays spelled out.
        is_centred = (source := x.producer()) is not None and source.op_type == "Sub" and self._op_type != _LAYER_NORM
        return self._guard is None or (not is_centred and self._guard(context.root, x, scale))

    def rewrite(self, op: Any, x: ir.Value, scale: ir.Value, epsilon: ir.Value, **_: Any) -> Any:
        return getattr(op, self._op_type)(x, scale, axis=-1, epsilon=scalar_of(epsilon))


class _BiasRule(pattern.RewriteRuleClassBase):
    """Moves a bias that is added after a `LayerNormalization` into that node."""

    def pattern(self, op: Any, x: Any, scale: Any, bias: Any) -> Any:
        return op.Add(op.LayerNormalization(x, scale, _outputs=["unbiased"]), bias)

    def check(self, context: Any, scale: ir.Value, bias: ir.Value, **_: Any) -> bool:
        return _is_per_channel(bias) and dims_of(bias) == dims_of(scale)

    def rewrite(self, op: Any, x: ir.Value, scale: ir.Value, bias: ir.Value, unbiased: Any) -> Any:
        return op.LayerNormalization(x, scale, bias, **unbiased.producer().attributes)


def _is_per_channel(value: ir.Value) -> bool:
    dims = dims_of(value)
    return dims is not None and len(dims) == 1 and dims != [1]


def _is_over_last_axis(context: Any, mean: ir.Node) -> bool:
    axes_input = constant_of(mean.inputs[1]) if len(mean.inputs) > 1 else None
    axes = list(mean.attributes.get_ints("axes", []) if axes_input is None else axes_input.numpy().ravel())
    return axes == [-1] and mean.attributes.get_int("keepdims", 1) == 1
