"""Validate the plain arguments that several public calls take."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from nbtools.base.errors import Error, unknown_name_error

Method = TypeVar("Method", bound=Callable[..., Any])

_TYPO_SIMILARITY = 0.85


def to_python(value: Any) -> Any:
    """Convert a NumPy scalar to the Python number. Return anything else unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def validate_max_kl(given: Any) -> float:
    """Check that a budget for the KL divergence is a number of 0 or more, and return it as a float."""
    budget = to_python(given)
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise Error(f"max_kl must be a number of 0 or more, not {budget!r}.")
    return float(budget)


def require_keywords(example: str) -> Callable[[Method], Method]:
    """Make a method refuse positional arguments with an error that shows `example`, which Python's own does not."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def wrapper(self: Any, /, *positional: Any, **keywords: Any) -> Any:
            if positional:
                raise Error(f"{method.__name__}() takes its arguments by keyword, as in {example}.")
            return method(self, **keywords)

        return cast("Method", wrapper)

    return decorate


def refuse_misspelt(keywords: Iterable[str], *own: str) -> None:
    """Raise if one of `keywords` looks like a typo of one of the call's `own` arguments.

    A call that forwards unknown keywords would otherwise report the typo as some unrelated error.
    """
    for name in keywords:
        if name not in own and difflib.get_close_matches(name, own, cutoff=_TYPO_SIMILARITY):
            raise unknown_name_error("argument", name, own)
