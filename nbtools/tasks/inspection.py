"""The call that `s.inspect` records, as a task describes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.imports import preload
from nbtools.parity.case import ReferenceCase
from nbtools.runtime.engine import Engine

_MAX_NAMED_INPUTS = 3


@dataclass(frozen=True)
class InspectedCall:
    """One call, which can be made on the inspected graphs and on their reference.

    Attributes:
        description: What its inputs are. It says so if they are not the user's.
        run: Makes the call. Any later one repeats the first: on the same inputs, and generating the same tokens.
        build_case: From a PyTorch model, and the decoder's tokens up to some step, to the same work in PyTorch.
    """

    description: str
    run: Callable[[Engine], object]
    build_case: Callable[[Any, np.ndarray | None], ReferenceCase]


def describe_inputs(inputs: Any, arrays: Mapping[str, Any], origin: str = "") -> str:
    """Such as `'Hello'`, or "dummy inputs: x [1, 8]" with that `origin`."""
    if isinstance(inputs, str):
        return repr(inputs if len(inputs) <= 60 else f"{inputs[:59]}…")
    named = [f"{name} {list(each.shape)}" if hasattr(each, "shape") else name for name, each in arrays.items()]
    shapes = ", ".join(named[:_MAX_NAMED_INPUTS]) + ", ..." * (len(named) > _MAX_NAMED_INPUTS)
    return ": ".join(filter(None, (origin, shapes))) or "no inputs"


def build_reference_call(model: Any, arrays: Mapping[str, Any]) -> ReferenceCase:
    preload("nbtools.parity.reference_call")
    from nbtools.parity.reference_call import ReferenceCall

    return ReferenceCall(model, arrays)
