"""The private part of onnxscript's pattern matcher that nbtools changes."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from onnxscript.rewriter import _matcher


def match_zero_exactly() -> AbstractContextManager[Any]:
    """Return a context in which only 0 matches a pattern's 0.

    Otherwise anything up to 1e-8 does, and the rule that drops `x + 0` also drops the epsilon under a division.
    """

    def is_close(found: float, wanted: float, rel_tol: float, abs_tol: float) -> bool:
        return math.isclose(found, wanted, rel_tol=rel_tol)

    return mock.patch.object(_matcher, "math", SimpleNamespace(isclose=is_close))
