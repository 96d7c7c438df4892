"""The page of an evaluation: the metrics with their intervals, latency and size, and the examples that changed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.wording import format_bytes, format_count
from nbtools.render.page import Block, Collapsible, Page, Table, Text, Tone, describes, plot_picture
from nbtools.render.results.generation import shorten_input
from nbtools.render.results.timing import format_duration

if TYPE_CHECKING:
    from nbtools.evaluation.estimates import Estimate, Interval
    from nbtools.evaluation.result import ChangedExample, Evaluation

_SHOWN_CHANGES = 10
_MAX_CHANGES = 200
_CONTEXT_LENGTH = 40
_OUTCOMES = {
    "within noise": "is within noise",
    "too few": "rests on too few examples to tell it from noise",
    "worse": "is a loss beyond noise",
    "better": "is a gain beyond noise on this data",
}


@describes("Evaluation")
def _describe_evaluation(evaluation: Evaluation) -> Page:
    notes = [Text(note, "quiet") for note in evaluation.notes if note not in evaluation.warnings]
    blocks: list[Block] = [
        Text(summarize_evaluation(evaluation), _choose_tone(evaluation)),
        *(Text(note, "warning") for note in evaluation.warnings),
        _tabulate_figures(evaluation),
        Text("In brackets: the 95% confidence interval, where there are enough examples.", "quiet"),
        *notes,
    ]
    if not evaluation.shows_data:
        blocks += [plot_picture(evaluation.plot(), "The evaluation's plot"), *_list_indices(evaluation)]
    elif evaluation.changes:
        blocks += _tabulate_changes(evaluation)
    return Page(f"Evaluation on {format_count(evaluation.count, 'example')}", blocks)


def summarize_evaluation(evaluation: Evaluation) -> str:
    """Say what the first metric shows, and how many answers changed."""
    changed = f"{len(evaluation.changes):,} of {format_count(evaluation.count, 'example')}"
    changes = f"The {evaluation.answer} changed in {changed}."
    if not evaluation.estimates:
        return changes
    first, other = next(iter(evaluation.estimates.values())), evaluation.reference_name
    # Where the meaning of an output is a guess, agreement alone could hide a large error.
    if (error := evaluation.estimates.get("relative_error")) and error is not first:
        changes += f" The relative error is {format_value(error, error.value)}."
    opening = f"The {first.metric.title} is {format_value(first, first.value)}"
    if first.outcome is None:
        return f"Against {other}, t{opening[1:]}{_format_interval(first, first.interval)}. {changes}"
    if first.outcome == "same":
        return f"{opening}, the same as for {other}. {changes}"
    return (
        f"{opening}, against {format_value(first, first.reference_value)} for {other}. The difference, "
        f"{_format_difference(first)}, {_OUTCOMES[first.outcome]}. {changes}"
    )


def _choose_tone(evaluation: Evaluation) -> Tone:
    """There is no budget here, so only a measured loss, or no change at all, gets a colour."""
    estimates = evaluation.estimates.values()
    if not all(np.isfinite(each.value) for each in estimates):
        return "bad"
    if any(each.outcome == "worse" for each in estimates):
        return "warning"
    return "plain" if evaluation.changes or evaluation.warnings else "good"


def format_value(estimate: Estimate, value: float) -> str:
    if estimate.metric.is_share:
        # A share that is nearly 0 or 1 must not read as exactly that.
        return f"{value:.3%}" if 0 < min(value, abs(1 - value)) < 0.001 else f"{value:.1%}"
    return f"{value:.6f}" if estimate.metric.is_higher_better else f"{value:.4g}"


def _format_interval(estimate: Estimate, interval: Interval | None) -> str:
    return f" [{', '.join(format_value(estimate, each) for each in interval)}]" if interval else ""


def _format_difference(estimate: Estimate) -> str:
    def format_signed(value: float) -> str:
        return f"{100 * value:+.2f}" if estimate.metric.is_share else f"{value:+.3g}"

    interval = estimate.difference_interval
    bounds = f" [{', '.join(map(format_signed, interval))}]" if interval else ""
    return f"{format_signed(estimate.difference)}{' points' * estimate.metric.is_share}{bounds}"


def capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]


def _tabulate_figures(evaluation: Evaluation) -> Table:
    rows: list[tuple[str, ...]] = []
    for each in evaluation.estimates.values():
        ours = format_value(each, each.value) + _format_interval(each, each.interval)
        theirs = format_value(each, each.reference_value) + _format_interval(each, each.reference_interval)
        outcome = "too few examples" if each.outcome == "too few" else each.outcome
        compared = (theirs, ours, f"{_format_difference(each)}, {outcome}") if outcome else ("", ours, "")
        rows.append((capitalize(each.metric.title), *compared))
    times = (
        " / ".join(map(format_duration, each.values())) for each in (evaluation.reference_latency, evaluation.latency)
    )
    ratio = evaluation.latency["p50"] / evaluation.reference_latency["p50"]
    rows.append(
        (f"Latency of one {evaluation.latency_unit}, {' / '.join(evaluation.latency)}", *times, f"{ratio:.2f}x")
    )
    share = f"{evaluation.size / evaluation.reference_size:.2f}x" if evaluation.reference_size else ""
    rows.append(("Size of the weights", format_bytes(evaluation.reference_size), format_bytes(evaluation.size), share))
    return Table(("", capitalize(evaluation.reference_name), "ONNX", "Difference"), rows)


def _list_indices(evaluation: Evaluation) -> list[Block]:
    indices = ", ".join(map(str, evaluation.changed[:_MAX_CHANGES])) + ", ..." * (
        len(evaluation.changed) > _MAX_CHANGES
    )
    return [Text(f"The examples that changed, counted from 0: {indices}.")] if indices else []


def _tabulate_changes(evaluation: Evaluation) -> list[Block]:
    worst = sorted(evaluation.changes, key=lambda each: -each.severity)[:_MAX_CHANGES]
    columns = 5 if any(each.label for each in worst) else 4
    header = ("Example", "Input", capitalize(evaluation.reference_name), "ONNX", "Label")[:columns]
    rows = [_format_change(each)[:columns] for each in worst]
    blocks: list[Block] = [Text("The examples that changed most:"), Table(header, rows[:_SHOWN_CHANGES])]
    if rest := len(evaluation.changes) - len(rows[:_SHOWN_CHANGES]):
        blocks.append(Collapsible(f"{rest:,} more are in .changes", [Table(header, rows[_SHOWN_CHANGES:])]))
    return blocks


def _format_change(change: ChangedExample) -> tuple[str, ...]:
    # Two long texts that begin alike are shown from just before they part.
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(change.expected, change.actual, strict=False))
    start = max(0, len(list(shared)) - _CONTEXT_LENGTH)
    answers = (shorten_input("…" * bool(start) + each[start:]) for each in (change.expected, change.actual))
    return (str(change.index), shorten_input(_format_input(change.input)), *answers, shorten_input(change.label))


def _format_input(example: Any) -> str:
    if isinstance(example, str | os.PathLike):
        return str(os.fspath(example))
    if isinstance(example, Mapping):
        for key in ("content", "text", "path"):
            if example.get(key) is not None:
                return _format_input(example[key])
        return ", ".join(f"{name} {list(getattr(each, 'shape', ())) or ''}".strip() for name, each in example.items())
    if isinstance(example, list | tuple) and all(isinstance(each, str | Mapping) for each in example):
        return " | ".join(map(_format_input, example))
    if hasattr(example, "width"):
        return str(getattr(example, "filename", "") or f"an image of {example.width} x {example.height}")
    return f"an array of {list(np.shape(example))}"
