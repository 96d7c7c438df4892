"""Evaluate the small integer tensors with which a graph computes shapes, as arrays of sympy expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

MAX_SHAPE_ELEMENTS = 16

KnownInputs = Sequence[np.ndarray | None]
"""The contents of each of a node's inputs; `None` where they are unknown."""


def to_expressions(numbers: Any) -> np.ndarray:
    """Convert integers, or sympy expressions, to an object array of sympy expressions."""
    return np.asarray(np.frompyfunc(_to_expression, 1, 1)(np.asarray(numbers, object)), object)


def _to_expression(number: Any) -> sympy.Expr:
    return number if isinstance(number, sympy.Basic) else sympy.Integer(int(number))


def numbers_in(expressions: np.ndarray | None) -> list[int] | None:
    """Return the entries as a flat list of integers, or `None` if any is symbolic."""
    is_plain = expressions is not None and all(each.is_Integer for each in expressions.flat)
    return [int(each) for each in expressions.flat] if expressions is not None and is_plain else None


def read_integers(node: ir.Node, name: str, index: int, known: KnownInputs) -> list[int] | None:
    """Read a list that old opsets give as the attribute `name`, and new ones as the input at `index`."""
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    return numbers_in(known[index]) if index < len(known) else None


def evaluate_node(node: ir.Node, known: KnownInputs) -> np.ndarray | None:
    """Compute the output of `node` from its inputs' contents. Return `None` if that is not possible."""
    rule = None if node.domain else _RULES.get(node.op_type)
    if rule is None or any(each is None and value for each, value in zip(known, node.inputs, strict=True)):
        return None
    try:
        return to_expressions(rule(node, known))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        # A rule met a symbolic entry where it needs a number, or a comparison that sympy cannot decide.
        return None


def _elementwise(function: Callable[..., Any]) -> Callable[[ir.Node, Any], Any]:
    return lambda node, known: np.frompyfunc(function, len(known), 1)(*known)


def _equal(left: sympy.Expr, right: sympy.Expr) -> int:
    return int(bool(sympy.Eq(left, right)))


def _divide(left: sympy.Expr, right: sympy.Expr) -> sympy.Expr:
    """Divide, if both signs are known: ONNX rounds towards zero, which equals the floor only for positive results."""
    if not (left.is_nonnegative and right.is_positive):
        raise ValueError
    return sympy.floor(left / right)


def _slice(node: ir.Node, known: Any) -> Any:
    (start,), (end,) = read_integers(node, "starts", 1, known) or [], read_integers(node, "ends", 2, known) or []
    (step,) = read_integers(node, "steps", 4, known) or [] if len(known) > 4 and known[4] is not None else [1]
    if known[0].ndim != 1:
        raise ValueError
    return known[0][start:end:step]


def _cast(node: ir.Node, known: Any) -> Any:
    if node.attributes.get_int("to") not in (ir.DataType.INT64, ir.DataType.INT32):
        raise ValueError
    return known[0]


def _constant_of_shape(node: ir.Node, known: Any) -> Any:
    (length,), fill = numbers_in(known[0]) or [], node.attributes.get_tensor("value")
    if fill is None or not fill.dtype.is_integer() or length > MAX_SHAPE_ELEMENTS:
        raise ValueError
    return [fill.numpy().item()] * length


_RULES: dict[str, Callable[[ir.Node, Any], Any]] = {
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "Div": _elementwise(_divide),
    "Min": _elementwise(sympy.Min),
    "Max": _elementwise(sympy.Max),
    "Equal": _elementwise(_equal),
    "Where": _elementwise(lambda condition, one, other: one if int(condition) else other),
    "Identity": lambda node, known: known[0],
    "Cast": _cast,
    "Slice": _slice,
    "ConstantOfShape": _constant_of_shape,
    "Concat": lambda node, known: np.concatenate(known, node.attributes.get_int("axis", 0)),
    "Gather": lambda node, known: np.take(known[0], known[1].astype(int), node.attributes.get_int("axis", 0)),
    "Reshape": lambda node, known: known[0].reshape(known[1].astype(int)),
    "Unsqueeze": lambda node, known: np.expand_dims(known[0], tuple(read_integers(node, "axes", 1, known) or [])),
    "Squeeze": lambda node, known: np.squeeze(known[0], tuple(read_integers(node, "axes", 1, known) or []) or None),
}
