"""Checks of the plain arguments that several calls take."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from nbtools.base.errors import Error, unknown_name_error

Method = TypeVar("Method", bound=Callable[..., Any])

_AS_GOOD_AS_THE_SAME = 0.85


def to_python(value: Any) -> Any:
    """A NumPy scalar as Python's own. Anything else stays as it is."""
    return value.item() if isinstance(value, np.generic) else value


def validate_max_kl(given: Any) -> float:
    budget = to_python(given)
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise Error(f"max_kl must be a number of 0 or more, not {budget!r}.")
    return float(budget)


def by_keyword(example: str) -> Callable[[Method], Method]:
    """For a method that takes keywords only. Python's own complaint does not say which."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def checked(self: Any, /, *unnamed: Any, **keywords: Any) -> Any:
            if unnamed:
                raise Error(f"{method.__name__}() takes its arguments by keyword, as in {example}.")
            return method(self, **keywords)

        return cast("Method", checked)

    return decorate


def refuse_misspelt(keywords: Iterable[str], *own: str) -> None:
    """A call that passes its further keywords on would have a typo in its `own` ones reported as something else."""
    for name in keywords:
        if name not in own and difflib.get_close_matches(name, own, cutoff=_AS_GOOD_AS_THE_SAME):
            raise unknown_name_error("argument", name, own)
