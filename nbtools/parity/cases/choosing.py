"""Choose the test cases for one model: the shared shapes, and those aimed at its steps, within a compute budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.data.cases import (
    LONG_CASE,
    LONG_TEXT,
    MEDIUM_CASE,
    MOST_ROWS,
    SHORT_CASES,
    CaseShape,
    count_parameters,
    is_large,
)
from nbtools.parity.cases.targets import Targets

# Work is parameters times positions. On two cores the first takes a few seconds, and the second well under one.
_MAX_WORK = 2e11
_MAX_LARGE_BATCH_WORK = 4e9
_MIN_CASES = 2
_MAX_TARGET_LENGTH = 4200
# An encoder of images or audio turns about this many input values into one position.
NUMBERS_PER_POSITION = 400


class ChosenCase(NamedTuple):
    """The shape of a test case, and the token that it is aimed at."""

    case: CaseShape
    token: int | None = None
    """The token id to feed in place of random ones."""


def choose_cases(
    bundle: Bundle, targets: Targets, positions_per_row: Callable[[CaseShape], float], reads_text: bool
) -> Iterator[ChosenCase]:
    """Yield the test cases, cheapest first.

    A model that `reads_text` gets the short ones, and a model of images or audio as many as the budget allows.
    `positions_per_row` estimates how many positions the model computes for one row of a case.
    """
    parameters = count_parameters(bundle)

    def estimate_work(case: CaseShape) -> float:
        return parameters * case.rows * positions_per_row(case)

    spent = 0.0
    for number, case in enumerate(SHORT_CASES):
        # The long text is this case again, only longer.
        if case == MEDIUM_CASE and reads_text and is_large(bundle):
            continue
        if reads_text or number < _MIN_CASES or spent + estimate_work(case) <= _MAX_WORK:
            spent += estimate_work(case)
            yield ChosenCase(case)
    one_row = CaseShape(rows=1, length=2)
    rows = int(min(MOST_ROWS, _MAX_LARGE_BATCH_WORK / estimate_work(one_row), LONG_TEXT / positions_per_row(one_row)))
    if rows >= 2 * max(case.rows for case in SHORT_CASES):
        yield ChosenCase(replace(one_row, rows=rows))
    yield from (ChosenCase(CaseShape(rows=1, length=3, source_length=3), token) for token in targets.tokens)
    # Both sides of each size that a step compares with: as a text's length, as a KV cache's, and as a batch size.
    for size in (size + above for size in targets.sizes for above in (0, 1) if size < _MAX_TARGET_LENGTH):
        aimed = [
            CaseShape(rows=1, length=size, source_length=size),
            CaseShape(rows=1, length=2, past=size - 1),
            CaseShape(rows=1, length=2, past=size),
        ]
        if size <= MOST_ROWS:
            aimed.append(replace(one_row, rows=size))
        yield from (ChosenCase(case) for case in aimed if estimate_work(case) <= 2 * _MAX_WORK)
    yield ChosenCase(LONG_CASE)
    yield from (ChosenCase(CaseShape(rows=1, length=length, source_length=length)) for length in targets.lengths)
    rules = bundle.spec.length_rules
    for length in rules.thresholds:
        # The long test case already exceeds a short window. A RoPE switch needs a decode step that crosses it.
        is_needed = length >= LONG_TEXT or length == rules.rope_changes_after
        case = CaseShape(rows=1, length=3, past=max(1, length - 1))
        if is_needed and length < _MAX_TARGET_LENGTH and estimate_work(case) <= 2 * _MAX_WORK:
            yield ChosenCase(case)


def describe_case(rows: int, sizes: list[str], padding: str, token: int | None = None) -> str:
    """Describe a test case, such as "batch size 3, 17 tokens, left padding"."""
    details = [f"batch size {rows}", *sizes]
    if padding != "none":
        details.append(f"{padding} padding")
    if token is not None:
        details.append(f"token id {token}")
    return ", ".join(details)


def describe_length(tokens: int) -> str:
    count = format_count(tokens, "token")
    return f"a long text of {count}" if tokens > max(case.length for case in SHORT_CASES) else count
