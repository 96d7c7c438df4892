"""Call a single file, whose graph runs a whole generation. Each surgery that builds one registers how to call it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.registry import Registry
from nbtools.bundle.bundle import MODEL
from nbtools.runtime.engine import Engine


@dataclass(frozen=True)
class SearchCall:
    """The inputs of one generation. Its ids, masks, lengths and ranges have been checked."""

    source: np.ndarray | None
    """The encoder input, if the model has an encoder."""
    source_mask: np.ndarray | None
    prompt: np.ndarray
    """All that the decoder starts from, including any start token or forced prefix."""
    prompt_mask: np.ndarray
    max_new_tokens: int
    seed: int
    settings: Mapping[str, Any]
    """Every setting in force, under transformers' names and with its defaults. None of them is `None`."""


@dataclass(frozen=True)
class SearchOutput:
    """What the search returns, with the fields of the result of `GenerationMixin.generate`."""

    sequences: np.ndarray
    sequences_scores: np.ndarray | None = None
    scores: np.ndarray | tuple[np.ndarray, ...] | None = None
    """For each step, (rows, vocabulary)."""
    beam_indices: np.ndarray | None = None


Run = Callable[[Engine, SearchCall], SearchOutput]


@dataclass(frozen=True)
class SingleFileCaller:
    """How to call the single files of one surgery."""

    run: Run
    keywords: tuple[str, ...]
    """What `generate` takes for such a file beyond transformers' own keywords. They arrive among the settings."""


CALLERS: Registry[SingleFileCaller] = Registry("single-file form")


def register_caller(surgery: str, keywords: tuple[str, ...] = ()) -> Callable[[Run], Run]:
    """Register the function that calls the graphs which `surgery` builds."""

    def register(run: Run) -> Run:
        CALLERS[surgery] = SingleFileCaller(run, keywords)
        return run

    return register


def run_file(engine: Engine, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run the single file's graph, which does the whole generation in one call."""
    return engine.runner(MODEL).run(feeds)
