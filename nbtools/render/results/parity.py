"""Pages for a parity check, and for its exhibit: both sides' task outputs, such as labels, beside each input.

Exhibits that are images are drawn by `plots/exhibits.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.wording import format_count
from nbtools.render.page import Block, Collapsible, Page, Table, Text, Tone, describe, describes
from nbtools.render.results.generation import shorten_input, warn_about_truncation

if TYPE_CHECKING:
    from nbtools.parity.forward.embeddings import Similarities
    from nbtools.parity.forward.general import Labels, Ranking, Scores
    from nbtools.parity.forward.keypoints import Keypoints
    from nbtools.parity.forward.masks import Masks
    from nbtools.parity.forward.transcripts import Transcripts
    from nbtools.parity.measurements import Exhibit
    from nbtools.parity.result import Parity


_MAX_ROWS = 100
_MAX_TOKENS = 64


@describes("Parity")
def _describe_parity(parity: Parity) -> Page:
    details = [_tabulate_texts(parity) if parity.traces else _tabulate_outputs(parity)]
    if parity.exhibit:
        details = [*describe(parity.exhibit).blocks, Collapsible("Errors by output", details)]
    cases = [_tabulate_cases(parity)] if parity.cases else []
    return Page("Parity", [Text(parity.verdict, tone_of(parity)), *details, *cases])


def tone_of(parity: Parity) -> Tone:
    """Return the tone in which to show the verdict."""
    return "bad" if not parity.ok else "warning" if parity.finding == "near tie" else "good"


def _tabulate_texts(parity: Parity) -> Block:
    rows = [
        (trace.prompt, "".join(trace.expected_text), "".join(trace.actual_text), f"{trace.errors.max():.1e}")
        for trace in parity.traces
    ]
    summary = f"Largest error {parity.max_error:.1e}, mean KL {parity.kl:.1e}"
    reached = [trace.reached_limit for trace in parity.traces]
    cut = warn_about_truncation(reached, "text", "the token limit", "To compare the rest, raise max_new_tokens.")
    return Collapsible(summary, [Table(("Prompt", "PyTorch", "ONNX", "Error"), rows), *cut])


def _tabulate_cases(parity: Parity) -> Block:
    rows = [
        (case.description, "skipped" if case.is_skipped else f"{case.error:.1e}", f"{case.output} {case.fault}".strip())
        if case.fault
        else (case.description, f"{case.error:.1e}", "passes")
        for case in parity.cases
    ]
    return Collapsible(format_count(len(rows), "test case"), [Table(("Test case", "Error", "Result"), rows)])


def _tabulate_outputs(parity: Parity) -> Block:
    rows = [
        (output.name, f"{output.error:.1e}", f"{output.allowed:.1e}", f"{output.cosine:.6f}")
        for output in parity.outputs
    ]
    return Table(("Output", "Error", "Tolerance", "Cosine"), rows)


def _tabulate_by_input(header: Sequence[str], inputs: Sequence[str], cells: Sequence[Sequence[str]]) -> Page:
    """Build a table with one row for each input, up to a limit."""
    names = inputs or [f"input {row}" for row in range(len(cells))]
    rows = [(shorten_input(name), *each) for name, each in zip(names, cells, strict=True)]
    rest = [Text(f"The first {_MAX_ROWS} of {format_count(len(rows), 'input')} are shown.", "quiet")]
    return Page("", [Table(("Input", *header), rows[:_MAX_ROWS]), *rest * (len(rows) > _MAX_ROWS)])


@describes("Exhibit")
def _describe_exhibit(exhibit: Exhibit) -> Page:
    return Page("")


@describes("Transcripts")
def _describe_transcripts(exhibit: Transcripts) -> Page:
    return _tabulate_by_input(
        ("PyTorch", "ONNX"), exhibit.inputs, list(zip(exhibit.expected, exhibit.actual, strict=True))
    )


@describes("Labels")
def _describe_labels(exhibit: Labels) -> Page:
    cells = [_format_token_labels(each) if each.tokens else _format_top_labels(each) for each in exhibit.rankings]
    return _tabulate_by_input(("PyTorch", "ONNX"), [each.input for each in exhibit.rankings], cells)


def _format_top_labels(ranking: Ranking) -> tuple[str, str]:
    top = ranking.actual_top
    return f"{ranking.labels[0]} ({ranking.expected[0]:.4f})", f"{ranking.labels[top]} ({ranking.actual[top]:.4f})"


def _format_token_labels(ranking: Ranking) -> tuple[str, str]:
    """Format PyTorch's label for every token, and the graph's labels where they differ."""
    changed = [f"{each.token}/{each.actual}" for each in ranking.tokens if each.actual != each.expected]
    expected = _join_tokens([f"{each.token}/{each.expected}" for each in ranking.tokens])
    return expected, f"the same, except {_join_tokens(changed)}" if changed else "the same"


def _join_tokens(tokens: Sequence[str]) -> str:
    return " ".join(tokens[:_MAX_TOKENS]) + f" and {len(tokens) - _MAX_TOKENS} more" * (len(tokens) > _MAX_TOKENS)


@describes("Scores")
def _describe_scores(exhibit: Scores) -> Page:
    cells = [
        (f"{expected:.4f}", f"{actual:.4f}") for expected, actual in zip(exhibit.expected, exhibit.actual, strict=True)
    ]
    return _tabulate_by_input(("PyTorch", "ONNX"), exhibit.inputs, cells)


@describes("Similarities")
def _describe_similarities(exhibit: Similarities) -> Page:
    """Show each input's best match on both sides: an image's text, or an embedding's nearest neighbour."""
    is_square = exhibit.rows == exhibit.columns
    if is_square and len(exhibit.rows) < 2:
        return Page("")

    def best(values: np.ndarray, column: int) -> str:
        row = int(np.where(is_square & (np.arange(len(values)) == column), -np.inf, values[:, column]).argmax())
        return f"{shorten_input(exhibit.rows[row])} ({values[row, column]:.4f})"

    cells = [(best(exhibit.expected, column), best(exhibit.actual, column)) for column in range(len(exhibit.columns))]
    found = "Nearest input (cosine)" if is_square else "Best text (probability)"
    return _tabulate_by_input((f"{found}, PyTorch", "ONNX"), exhibit.columns, cells)


@describes("Masks")
def _describe_masks(exhibit: Masks) -> Page:
    return _tabulate_by_input(
        ("Mean IoU with PyTorch's masks",), exhibit.inputs, [[f"{each:.4f}"] for each in exhibit.overlaps]
    )


@describes("Keypoints")
def _describe_keypoints(exhibit: Keypoints) -> Page:
    cells = [(f"{(moved == 0).sum()} of {len(moved)}", f"{moved.max():.0f}") for moved in exhibit.distances]
    return _tabulate_by_input(("Keypoints that match PyTorch's", "Largest distance, in pixels"), exhibit.inputs, cells)
