"""The measurements that a comparison produces. `verdict.py` judges them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbtools.data.metrics import kl_divergence  # noqa: F401
from nbtools.parity.case import Pair, ParityCase
from nbtools.runtime.engine import Engine

KL, COSINE, OVERLAP = "KL", "1 - cosine", "1 - IoU"
BUDGETS = {KL: 0.05, COSINE: 0.01, OVERLAP: 0.05}
"""The error that a lossy step may cause by default, in each measure."""


@dataclass(frozen=True)
class TextDivergence:
    """The first new token at which the texts that the two sides generate differ."""

    index: int
    expected: str
    actual: str
    margin: float
    """How far PyTorch's best candidate led its second. In beam search, the gap between the two results' scores."""
    gap: float
    """How far PyTorch's choice led the graph's, by PyTorch's scores."""


class Candidate(NamedTuple):
    """A token that one side ranks high at some position, by its logits before any logits processor."""

    token: str
    token_id: int
    logit: float
    probability: float


@dataclass(frozen=True, eq=False)
class Trace:
    """The teacher-forced comparison of one sequence. Each array entry is about the logits after that token."""

    tokens: list[str]
    prompt_length: int
    """How many of the entries came from the prefill. Each later one took a decode step."""
    errors: np.ndarray
    kl: np.ndarray
    agrees: np.ndarray
    """Whether both rank the same token first."""
    allowed: float
    expected_text: list[str]
    actual_text: list[str]
    """The new tokens of each side when it generates by itself, without teacher forcing."""
    divergence: TextDivergence | None
    scores: tuple[float, float] | None = None
    """In beam search: PyTorch's score for its sequence, and the graph's for its own."""
    prompt: str = ""
    reached_limit: bool = False
    picture: np.ndarray | None = None
    """The prompt's last image as the model saw it, or the spectrogram of its recording."""
    expected_candidates: Sequence[Sequence[Candidate]] = ()
    actual_candidates: Sequence[Sequence[Candidate]] = ()
    """For each entry, the top candidates of each side for the next token, best first."""

    @property
    def default_position(self) -> int:
        """The entry to look at first: the first that ranks another new token first, or else the end of the prompt."""
        first = max(0, self.prompt_length - 1)
        return first + int(np.argmin(self.agrees[first:]))


@dataclass(frozen=True, eq=False)
class PassageScores:
    """The teacher-forced comparison of one built-in passage, with the fields of a `Trace` that a budget needs."""

    kl: np.ndarray
    agrees: np.ndarray
    prompt_length: int


@dataclass(frozen=True)
class GenerationComparison:
    """The traces of a model that generates text, and what it takes to run their comparison again."""

    traces: tuple[Trace, ...]
    test_case: ParityCase
    engine: Engine
    pairs: tuple[Pair, ...]
    """The teacher-forced logits of both sides."""
    differing_settings: tuple[str, ...] = ()
    """Where the saved generation config and the reference's differ."""
    other_search: str = ""
    """How the two searches differ, if they do so for a reason other than the logits."""
    passages: tuple[PassageScores, ...] = ()
    has_natural_text: bool = True
    """Whether the passages are text. Without a tokenizer they are random tokens."""


@dataclass(frozen=True)
class OutputGap:
    """How far one output is from the reference's, for a graph that does not generate text."""

    name: str
    error: float
    allowed: float
    cosine: float
    remark: str = ""
    """What is wrong if no number can say it, such as a different shape."""
    has_nan: bool = False
    """Whether both sides give NaN in the same places, which were then not compared."""
    kl: float | None = None
    """The mean KL divergence, for the logits of a plain file that is judged by it."""


@dataclass(frozen=True)
class CaseResult:
    """The result of one test case of default parity.

    Attributes:
        description: The inputs, such as "batch size 3, 17 tokens, left padding".
        output: The output that failed, or else the one with the largest error.
        error: The largest absolute difference in that output.
        fault: What is wrong, as the end of a sentence about `output`. Empty if the case passed.
        is_skipped: Whether the case could not be run, for the reason in `fault`.
    """

    description: str
    output: str
    error: float
    fault: str = ""
    is_skipped: bool = False

    @property
    def has_failed(self) -> bool:
        return bool(self.fault) and not self.is_skipped


@dataclass(frozen=True, eq=False, kw_only=True)
class Exhibit:
    """Both sides' results in the task's own terms, such as labels, transcripts, masks or audio.

    Attributes:
        summary: One sentence on how the two compare.
        harm: The error, in `measure`. It is 0 for identical results.
        measure: The name of the task's metric, such as "KL", "1 - cosine" or "1 - IoU".
    """

    summary: str
    harm: float
    measure: str = KL

    @property
    def budget(self) -> float:
        """The error that a lossy step may cause, unless the user passes another budget."""
        return BUDGETS[self.measure]
