"""What the tracer took for granted about sizes. ONNX drops these conditions, so verification has to try them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from nbtools.conversion.plan import LENGTH, SOURCE_LENGTH, Case, PartPlan
from nbtools.conversion.source_location import place, source_line

_SMALL_SIZES = range(1, 10)
_LONG = 66


@dataclass(frozen=True)
class Assumption:
    condition: Any
    """A sympy condition over the names of the axes."""
    module: str
    source: str

    def holds(self, case: Case) -> bool:
        sizes = {symbol: case.size(symbol.name) for symbol in self.condition.free_symbols}
        try:
            return bool(self.condition.subs(sizes))
        except (ZeroDivisionError, TypeError):
            # At a size below a patch or a stride, the condition divides by nothing.
            return False

    def __str__(self) -> str:
        return f"{self.condition}, in {place(self.module, self.source)}"


def assumptions_from(guards: Sequence[Any], modules: Sequence[str], axes: Mapping[Any, str]) -> list[Assumption]:
    """`guards` are torch's, `modules` says where each arose, and `axes` names torch's symbols."""
    names = {symbol: sympy.Symbol(axis, integer=True) for symbol, axis in axes.items()}
    found: dict[Any, Assumption] = {}
    for index, guard in enumerate(guards):
        if guard.expr.free_symbols <= names.keys() and (condition := guard.expr.xreplace(names)).free_symbols:
            module = modules[index] if index < len(modules) else ""
            found.setdefault(condition, Assumption(condition, module, _source(guard.sloc)))
    return list(found.values())


def breaking_cases(assumptions: Sequence[Assumption], part: PartPlan) -> Iterator[tuple[Assumption, Case]]:
    """Sizes that break the assumptions which the part's own checks all keep."""
    for assumption in assumptions:
        if not all(map(assumption.holds, part.checks)):
            continue
        if breaking := [case for case in _near(assumption, part) if part.fits(case) and not assumption.holds(case)]:
            case = max(breaking, key=part.affords)
            yield assumption, case
            # Behind this condition may wait another, which the trace never reached.
            lengths = {axis: max(size, _LONG) for axis, size in case.sizes.items() if axis in (LENGTH, SOURCE_LENGTH)}
            longer = Case({**case.sizes, **lengths})
            if longer != case and part.affords(longer) and part.fits(longer) and not assumption.holds(longer):
                yield assumption, longer


def _near(assumption: Assumption, part: PartPlan) -> Iterator[Case]:
    numbers = {abs(int(number)) for number in assumption.condition.atoms(sympy.Integer)}
    others = {0, *part.traced.sizes.values()}
    sizes = {number + step - other for number in numbers for step in (0, 1, 2) for other in others}
    for size in sorted(size for size in {*sizes, *_SMALL_SIZES} if size > 0):
        # The last axis is the cache's length where there is one, and that is the cheapest to make long.
        for axis in reversed(list(part.traced.sizes)):
            yield Case({**part.traced.sizes, axis: size})


def _source(location: Any) -> str:
    frame = location.framework_loc
    if match := re.search(r"(\S+):(\d+)", frame) if isinstance(frame, str) else None:
        return source_line([(match[1], int(match[2]))])
    return source_line([(frame.filename, frame.lineno)]) if hasattr(frame, "filename") else ""
