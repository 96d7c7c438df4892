"""The tracer's guards: conditions on sizes that it assumed. ONNX drops them, so verification tries to break them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from nbtools.conversion.plan import LENGTH, SOURCE_LENGTH, Case, PartPlan
from nbtools.conversion.source_location import format_location, format_source_line

_SMALL_SIZES = range(1, 10)
_LONGER_LENGTH = 66


@dataclass(frozen=True)
class Assumption:
    """A condition on sizes under which the trace is valid, with the module and source line at which it arose."""

    condition: sympy.Basic
    """A sympy condition over the names of the axes."""
    module: str
    source: str

    def holds(self, case: Case) -> bool:
        """Evaluate the condition at the sizes of `case`."""
        sizes = {symbol: case.size(symbol.name) for symbol in self.condition.free_symbols}
        try:
            return bool(self.condition.subs(sizes))
        except (ZeroDivisionError, TypeError):
            # At a size smaller than an image patch or a stride, the condition divides by zero.
            return False

    def __str__(self) -> str:
        return f"{self.condition}, in {format_location(self.module, self.source)}"


def convert_guards(guards: Sequence[Any], modules: Sequence[str], axes: Mapping[Any, str]) -> list[Assumption]:
    """Convert torch's `guards`, given the module in which each arose and the axis name of each of torch's symbols."""
    names = {symbol: sympy.Symbol(axis, integer=True) for symbol, axis in axes.items()}
    found: dict[Any, Assumption] = {}
    for index, guard in enumerate(guards):
        if guard.expr.free_symbols <= names.keys() and (condition := guard.expr.xreplace(names)).free_symbols:
            module = modules[index] if index < len(modules) else ""
            found.setdefault(condition, Assumption(condition, module, _format_guard_source(guard.sloc)))
    return list(found.values())


def find_pinning_assumption(assumptions: Sequence[Assumption], part: PartPlan) -> Assumption | None:
    """Find an assumption that ties one axis to about its traced size, such as `height // 32 == 7`."""
    for assumption in assumptions:
        condition = assumption.condition
        if condition.is_Equality and len(condition.free_symbols) == 1:
            axis = str(next(iter(condition.free_symbols)))
            size = part.traced.sizes.get(axis)
            others = (Case({**part.traced.sizes, axis: each}) for each in (size // 2, 2 * size)) if size else None
            if others and not any(map(assumption.holds, others)):
                return assumption
    return None


def find_breaking_cases(assumptions: Sequence[Assumption], part: PartPlan) -> Iterator[tuple[Assumption, Case]]:
    """Find sizes that break an assumption, for each assumption that all of the plan's own test cases satisfy."""
    for assumption in assumptions:
        if not all(map(assumption.holds, part.checks)):
            continue
        if breaking := [
            case for case in _list_nearby_cases(assumption, part) if part.fits(case) and not assumption.holds(case)
        ]:
            case = max(breaking, key=part.affords)
            yield assumption, case
            # The untraced branch may hold another condition on the length, so also try a longer input.
            lengths = {
                axis: max(size, _LONGER_LENGTH) for axis, size in case.sizes.items() if axis in (LENGTH, SOURCE_LENGTH)
            }
            longer = Case({**case.sizes, **lengths})
            if longer != case and part.affords(longer) and part.fits(longer) and not assumption.holds(longer):
                yield assumption, longer


def _list_nearby_cases(assumption: Assumption, part: PartPlan) -> Iterator[Case]:
    """List small sizes, and sizes around each number in the condition, on one axis at a time."""
    numbers = {abs(int(number)) for number in assumption.condition.atoms(sympy.Integer)}
    others = {0, *part.traced.sizes.values()}
    sizes = {number + step - other for number in numbers for step in (0, 1, 2) for other in others}
    for size in sorted(size for size in {*sizes, *_SMALL_SIZES} if size > 0):
        # The last axis is the cache's length where there is one, and that is the cheapest to make long.
        for axis in reversed(list(part.traced.sizes)):
            yield Case({**part.traced.sizes, axis: size})


def _format_guard_source(location: Any) -> str:
    """Format the source line of a guard, which torch gives as text or as a stack frame."""
    frame = location.framework_loc
    if match := re.search(r"(\S+):(\d+)", frame) if isinstance(frame, str) else None:
        return format_source_line([(match[1], int(match[2]))])
    return format_source_line([(frame.filename, frame.lineno)]) if hasattr(frame, "filename") else ""
