"""The sweep's results: one small JSON file for each architecture, so that a sweep can stop and resume."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path


class Outcome(StrEnum):
    """What became of one architecture."""

    EXACT = "exact"
    NO_CACHE = "no-cache"
    TEXT_ONLY = "text-only"
    REFUSED = "refused"
    CRASHED = "crashed"
    OVER_LIMIT = "over-limit"
    WRONG = "wrong"
    NOT_BUILT = "not-built"
    NOT_RUN = "not-run"
    BUILT = "built"
    """PyTorch runs it, and the export was not tried."""


@dataclass(frozen=True)
class Result:
    """One architecture's outcome and its cause, the CPU time that it took, and the commit that it ran on."""

    mapping: str
    model_type: str
    outcome: Outcome
    cause: str
    seconds: float
    commit: str

    def save(self, folder: Path) -> None:
        path = folder / f"{self.mapping}.{self.model_type}.json"
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(path)


def load_results(folder: Path) -> dict[tuple[str, str], Result]:
    """Read every result in `folder`, by mapping and `model_type`."""
    records = (json.loads(path.read_text()) for path in sorted(folder.glob("*.json")))
    results = (Result(**{**record, "outcome": Outcome(record["outcome"])}) for record in records)
    return {(result.mapping, result.model_type): result for result in results}
