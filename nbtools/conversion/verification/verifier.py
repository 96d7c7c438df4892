"""The interface through which the pipeline hands an export to the task that verifies it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from nbtools.bundle.bundle import Bundle
from nbtools.conversion.plan import Plan
from nbtools.conversion.tracing.capture import Captured
from nbtools.conversion.verification.checks import Verification
from nbtools.conversion.verification.oracle import Oracle


@dataclass(frozen=True)
class TracedExport:
    """Everything that verification needs: the reference model, the plan, the traces and the graphs."""

    oracle: Oracle
    plan: Plan
    captured: Mapping[str, Captured]
    traced: Bundle
    """One graph for each part of the plan."""
    finished: Bundle
    """The graphs that the user gets. A plan may join the traced ones, as for a merged decoder."""
    processor: Any


class Verifier(Protocol):
    """Verifies one kind of model. Each task implements it."""

    def verify(self, export: TracedExport) -> tuple[Verification, Bundle]:
        """Return the checks that passed, and the finished bundle with what they found out about the model."""
