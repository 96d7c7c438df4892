"""How a comparison reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.wording import format_count
from nbtools.render.generation import warn_of_limit
from nbtools.render.page import Block, Fold, Page, Table, Text, Tone, describe, describes

if TYPE_CHECKING:
    from nbtools.parity.result import Parity


@describes("Parity")
def _parity(parity: Parity) -> Page:
    details = [_texts(parity) if parity.traces else _outputs(parity)]
    if parity.exhibit:
        details = [*describe(parity.exhibit).blocks, Fold("Errors by output", details)]
    cases = [_list_cases(parity)] if parity.cases else []
    return Page("Parity", [Text(parity.verdict, tone_of(parity)), *details, *cases])


def tone_of(parity: Parity) -> Tone:
    return "bad" if not parity.ok else "warning" if parity.finding == "near tie" else "good"


def _texts(parity: Parity) -> Block:
    rows = [
        (trace.prompt, "".join(trace.expected_text), "".join(trace.actual_text), f"{trace.errors.max():.1e}")
        for trace in parity.traces
    ]
    summary = f"Largest error {parity.max_error:.1e}, mean KL {parity.kl:.1e}"
    reached = [trace.reached_limit for trace in parity.traces]
    cut = warn_of_limit(reached, "text", "the token limit", "To compare the rest, raise max_new_tokens.")
    return Fold(summary, [Table(("Prompt", "PyTorch", "ONNX", "Error"), rows), *cut])


def _list_cases(parity: Parity) -> Block:
    rows = [
        (case.description, "skipped" if case.is_skipped else f"{case.error:.1e}", f"{case.output} {case.fault}".strip())
        if case.fault
        else (case.description, f"{case.error:.1e}", "passes")
        for case in parity.cases
    ]
    return Fold(format_count(len(rows), "test case"), [Table(("Test case", "Error", "Result"), rows)])


def _outputs(parity: Parity) -> Block:
    rows = [(gap.name, f"{gap.error:.1e}", f"{gap.allowed:.1e}", f"{gap.cosine:.6f}") for gap in parity.outputs]
    return Table(("Output", "Error", "Tolerance", "Cosine"), rows)
