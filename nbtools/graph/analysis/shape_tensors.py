"""The contents of the small integer tensors with which a graph computes shapes, as arrays of sympy expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

LONGEST = 16

Known = Sequence[np.ndarray | None]


def as_extents(numbers: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(_as_expression, 1, 1)(np.asarray(numbers, object)), object)


def _as_expression(number: Any) -> Any:
    return number if isinstance(number, sympy.Basic) else sympy.Integer(int(number))


def numbers_in(extents: np.ndarray | None) -> list[int] | None:
    """The entries in order, if each is a plain number."""
    is_plain = extents is not None and all(each.is_Integer for each in extents.flat)
    return [int(each) for each in extents.flat] if extents is not None and is_plain else None


def integers(node: ir.Node, name: str, index: int, known: Known) -> list[int] | None:
    """A list that old opsets give as an attribute, and new ones as the input at `index`."""
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    return numbers_in(known[index]) if index < len(known) else None


def evaluate(node: ir.Node, known: Known) -> np.ndarray | None:
    """What `node` gives for these inputs; `None` where that cannot be told."""
    rule = None if node.domain else _RULES.get(node.op_type)
    if rule is None or any(each is None and value for each, value in zip(known, node.inputs, strict=True)):
        return None
    try:
        return as_extents(rule(node, known))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        # A rule met an entry that is no plain number where it needs one, or a comparison that is open.
        return None


def _each(function: Callable[..., Any]) -> Callable[[ir.Node, Any], Any]:
    return lambda node, known: np.frompyfunc(function, len(known), 1)(*known)


def _equal(left: Any, right: Any) -> int:
    return int(bool(sympy.Eq(left, right)))


def _quotient(left: Any, right: Any) -> Any:
    """ONNX rounds towards zero."""
    if not (left.is_nonnegative and right.is_positive):
        raise ValueError
    return sympy.floor(left / right)


def _slice(node: ir.Node, known: Any) -> Any:
    (start,), (end,) = integers(node, "starts", 1, known) or [], integers(node, "ends", 2, known) or []
    (step,) = integers(node, "steps", 4, known) or [] if len(known) > 4 and known[4] is not None else [1]
    if known[0].ndim != 1:
        raise ValueError
    return known[0][start:end:step]


def _cast(node: ir.Node, known: Any) -> Any:
    if node.attributes.get_int("to") not in (ir.DataType.INT64, ir.DataType.INT32):
        raise ValueError
    return known[0]


def _filled(node: ir.Node, known: Any) -> Any:
    (length,), fill = numbers_in(known[0]) or [], node.attributes.get_tensor("value")
    if fill is None or not fill.dtype.is_integer() or length > LONGEST:
        raise ValueError
    return [fill.numpy().item()] * length


_RULES: dict[str, Callable[[ir.Node, Any], Any]] = {
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "Div": _each(_quotient),
    "Min": _each(sympy.Min),
    "Max": _each(sympy.Max),
    "Equal": _each(_equal),
    "Where": _each(lambda condition, one, other: one if int(condition) else other),
    "Identity": lambda node, known: known[0],
    "Cast": _cast,
    "Slice": _slice,
    "ConstantOfShape": _filled,
    "Concat": lambda node, known: np.concatenate(known, node.attributes.get_int("axis", 0)),
    "Gather": lambda node, known: np.take(known[0], known[1].astype(int), node.attributes.get_int("axis", 0)),
    "Reshape": lambda node, known: known[0].reshape(known[1].astype(int)),
    "Unsqueeze": lambda node, known: np.expand_dims(known[0], tuple(integers(node, "axes", 1, known) or [])),
    "Squeeze": lambda node, known: np.squeeze(known[0], tuple(integers(node, "axes", 1, known) or []) or None),
}
