"""Measure one ONNX graph against another, for files that have no PyTorch model behind them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.rounding import allowed_error, errors
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import name_of
from nbtools.parity.measurements import OutputGap
from nbtools.runtime.forward import feeds_for
from nbtools.runtime.made_up import made_up
from nbtools.runtime.runner import Placement, Runner

_RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}


def measure(
    before: ir.Model, after: ir.Model, given: Mapping[str, Any], placement: Placement
) -> tuple[list[OutputGap], list[str]]:
    """The outputs that both have, and the names of the others. Inputs that are not given are made up."""
    inputs = {**made_up(before.graph, given), **made_up(after.graph, given), **given}
    if stray := {name: inputs[name] for name in given if name not in _input_names(before) | _input_names(after)}:
        feeds_for(after.graph, stray)
    try:
        expected = _run(before, inputs, placement)
    except Error as error:
        invented = ", ".join(name for name in inputs if name not in given)
        if not invented:
            raise
        raise Error(f"{error} The values of {invented} were made up; pass real ones to parity() by keyword.") from error
    actual = _run(after, inputs, placement)
    if not (shared := [name for name in expected if name in actual]):
        raise Error(f"The two graphs share no output: {list(expected)} against {list(actual)}. Give them one name.")
    return [gap_between(name, actual[name], expected[name]) for name in shared], sorted(expected.keys() ^ actual.keys())


def _input_names(model: ir.Model) -> set[str]:
    return set(map(name_of, model.graph.inputs))


def _run(model: ir.Model, inputs: Mapping[str, Any], placement: Placement) -> dict[str, np.ndarray]:
    """Random operators get fixed seeds, so that both sides draw the same noise."""
    seeded = snapshot(model)
    for index, node in enumerate(node for node in seeded.graph.all_nodes() if node.op_type in _RANDOM_OPS):
        if "seed" not in node.attributes:
            node.attributes["seed"] = ir.AttrFloat32("seed", index + 1.0)
    feeds = feeds_for(model.graph, {name: inputs[name] for name in _input_names(model) & inputs.keys()})
    return Runner(seeded, placement, "model").run(feeds)


def gap_between(name: str, actual: Any, expected: Any) -> OutputGap:
    if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "biuf":
        is_same = repr(actual) == repr(expected) if np.size(expected) < 2 else np.array_equal(actual, expected)
        return OutputGap(name, 0.0, 0.0, 1.0) if is_same else OutputGap(name, np.inf, 0.0, 0.0, "differs")
    if np.shape(actual) != expected.shape:
        return OutputGap(name, np.inf, 0.0, 0.0, f"has the shape {np.shape(actual)} in place of {expected.shape}")
    error = float(errors(actual, expected).max(initial=0))
    ours, theirs = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        cosine = ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs)) if error else 1.0
    remark = "" if np.isfinite(error) else "is not finite"
    return OutputGap(name, error, allowed_error(expected), float(np.nan_to_num(cosine)), remark)
