"""How a comparison reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.render.page import Block, Fold, Page, Table, Text, Tone, describe, describes

if TYPE_CHECKING:
    from nbtools.parity.result import Parity


@describes("Parity")
def _parity(parity: Parity) -> Page:
    details = [_texts(parity) if parity.traces else _outputs(parity)]
    if parity.exhibit:
        details = [*describe(parity.exhibit).blocks, Fold("Errors by output", details)]
    return Page("Parity", [Text(parity.verdict, tone_of(parity)), *details])


def tone_of(parity: Parity) -> Tone:
    return "bad" if not parity.ok else "warning" if parity.finding == "near tie" else "good"


def _texts(parity: Parity) -> Block:
    rows = [
        (str(row), "".join(trace.expected_text), "".join(trace.actual_text), f"{trace.errors.max():.1e}")
        for row, trace in enumerate(parity.traces)
    ]
    summary = f"Largest error {parity.max_error:.1e}, mean KL {parity.kl:.1e}"
    return Fold(summary, [Table(("Row", "PyTorch", "ONNX", "Error"), rows)])


def _outputs(parity: Parity) -> Block:
    rows = [(gap.name, f"{gap.error:.1e}", f"{gap.allowed:.1e}", f"{gap.cosine:.6f}") for gap in parity.outputs]
    return Table(("Output", "Error", "Rounding explains", "Cosine"), rows)
