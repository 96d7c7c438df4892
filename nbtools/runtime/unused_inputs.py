"""Inputs that a text model accepts in PyTorch, and for which its graph needs no input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.bundle import TextFacts
from nbtools.runtime.inputs import as_numbers


def drop_unused_inputs(text: TextFacts, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` without the inputs that change nothing in PyTorch. Refuse one that would."""
    for name in text.zero_default_inputs:
        if given.get(name) is not None and as_numbers(name, given[name]).any():
            raise Error(
                f"This model reads {name}, and its graph was exported with their default of all zeros. "
                "Pass zeros, or leave them out."
            )
    unused = {*text.ignored_inputs, *text.zero_default_inputs}
    return {name: value for name, value in given.items() if name not in unused}
