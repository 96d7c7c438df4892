"""Choose the test cases for one model: the shared ones, those that its steps call for, and as many as it can afford."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.data.cases import LONG_CASE, LONG_TEXT, MOST_ROWS, SHORT_CASES, CaseShape
from nbtools.graph.weights import tensors_by_part
from nbtools.parity.cases.targets import Targets

# Work is counted as parameters times positions. These are a few seconds and a moment on two cores.
_MOST_WORK = 2e11
_MOST_WORK_FOR_MANY_ROWS = 4e9
_ALWAYS_RUN = 2
_LONGEST_AIMED_AT = 4200
# An encoder of images or audio makes one position of about so many input numbers.
NUMBERS_PER_POSITION = 400


class Choice(NamedTuple):
    case: CaseShape
    token: int | None = None
    """The id that the case is to be filled with, in place of random ones."""


def choose_cases(
    bundle: Bundle, targets: Targets, positions_per_row: Callable[[CaseShape], float], reads_text: bool
) -> Iterator[Choice]:
    """The cheap ones come first. A model of text gets all of them, and one of images or audio stops at a budget."""
    parameters = max(1, sum(tensor.size for _, _, tensor in tensors_by_part(bundle)))

    def work(case: CaseShape) -> float:
        return parameters * case.rows * positions_per_row(case)

    spent = 0.0
    for number, case in enumerate(SHORT_CASES):
        if reads_text or number < _ALWAYS_RUN or spent + work(case) <= _MOST_WORK:
            spent += work(case)
            yield Choice(case)
    one_row = CaseShape(rows=1, length=2)
    rows = int(min(MOST_ROWS, _MOST_WORK_FOR_MANY_ROWS / work(one_row), LONG_TEXT / positions_per_row(one_row)))
    if rows > max(case.rows for case in SHORT_CASES):
        yield Choice(replace(one_row, rows=rows))
    yield from (Choice(CaseShape(rows=1, length=3, source_length=3), token) for token in targets.tokens)
    for size in (size + above for size in targets.sizes for above in (0, 1) if size < _LONGEST_AIMED_AT):
        aimed = [CaseShape(1, size, source_length=size), CaseShape(1, 2, past=size - 1), CaseShape(1, 2, past=size)]
        aimed += [replace(one_row, rows=size)] * (size <= MOST_ROWS)
        yield from (Choice(case) for case in aimed if work(case) <= 2 * _MOST_WORK)
    yield Choice(LONG_CASE)
    yield from (Choice(CaseShape(rows=1, length=length, source_length=length)) for length in targets.lengths)
    rules = bundle.spec.length_rules
    for length in rules.thresholds:
        # The other test cases pass a short window anyway, but a KV cache is rebuilt only by a step that crosses.
        is_due = length >= LONG_TEXT or length == rules.rope_changes_after
        case = CaseShape(rows=1, length=3, past=max(1, length - 1))
        if is_due and length < _LONGEST_AIMED_AT and work(case) <= 2 * _MOST_WORK:
            yield Choice(case)


def describe_case(rows: int, sizes: list[str], padding: str, token: int | None = None) -> str:
    """Such as "batch size 3, 17 tokens, left padding"."""
    details = [*sizes, *[f"{padding} padding"] * (padding != "none"), *[f"token id {token}"] * (token is not None)]
    return ", ".join([f"batch size {rows}", *details])


def describe_length(tokens: int) -> str:
    return f"{'a long text of ' * (tokens > SHORT_CASES[-2].length)}{format_count(tokens, 'token')}"
