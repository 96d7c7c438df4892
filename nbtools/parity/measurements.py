"""What a comparison found, before anyone says whether that is good."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbtools.data.metrics import kl_divergence  # noqa: F401
from nbtools.parity.case import Pair, ParityCase
from nbtools.runtime.engine import Engine


@dataclass(frozen=True)
class Divergence:
    """The first new token at which the two free-running texts differ."""

    index: int
    expected: str
    actual: str
    margin: float
    """How far PyTorch's best candidate led its second. In beam search, the gap between the two results' scores."""
    gap: float
    """How far, in PyTorch's eyes, its own choice led the one that the graph made."""


@dataclass(frozen=True, eq=False)
class Trace:
    """One sequence. Both sides were fed PyTorch's tokens, and each entry is about the logits after its token."""

    tokens: list[str]
    prompt_length: int
    """How many of the entries came from the prompt's one pass. Each later one took a cached step."""
    errors: np.ndarray
    kl: np.ndarray
    agrees: np.ndarray
    """Whether both rank the same token first."""
    allowed: float
    expected_text: list[str]
    actual_text: list[str]
    """The new tokens of each side when it runs freely."""
    divergence: Divergence | None
    scores: tuple[float, float] | None = None
    """In beam search: PyTorch's score for its sequence, and the graph's for its own."""
    prompt: str = ""
    reached_limit: bool = False


@dataclass(frozen=True)
class Measured:
    """The traces of a model that generates, and what it takes to run their comparison again."""

    traces: tuple[Trace, ...]
    test_case: ParityCase
    engine: Engine
    pairs: tuple[Pair, ...]
    """The teacher-forced logits of both sides."""
    differing_settings: tuple[str, ...] = ()
    """Where the saved generation config and the reference's differ."""
    other_search: str = ""
    """Set if the two searches are seen to differ whatever the logits, and says how."""


@dataclass(frozen=True)
class OutputGap:
    """One output of a graph that does not generate."""

    name: str
    error: float
    allowed: float
    cosine: float
    remark: str = ""
    has_nan: bool = False
    """Whether both sides give NaN in the same places, which were then not compared."""


@dataclass(frozen=True)
class CaseResult:
    """One test case, by the output that came closest to its limit."""

    description: str
    output: str
    error: float
    """The largest absolute difference."""
    fault: str = ""
    """What is wrong, as the end of a sentence about `output`. Empty if the case passed."""
    is_skipped: bool = False
    """Whether the case could not be run, for the reason in `fault`."""

    @property
    def has_failed(self) -> bool:
        return bool(self.fault) and not self.is_skipped


KL, COSINE, OVERLAP = "KL", "1 - cosine", "1 - IoU"
BUDGETS = {KL: 0.05, COSINE: 0.01, OVERLAP: 0.05}


@dataclass(frozen=True, eq=False, kw_only=True)
class Exhibit:
    """What both sides made of the inputs, as the task's users would look at it: transcripts, masks, sounds."""

    summary: str
    """One sentence on how the two compare."""
    harm: float
    """The task's own measure of the difference. It is 0 for none."""
    measure: str = KL

    @property
    def budget(self) -> float:
        """The harm that a lossy step may do, unless the user says otherwise."""
        return BUDGETS[self.measure]
