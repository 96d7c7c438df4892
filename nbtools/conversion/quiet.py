"""Keeps the libraries' talk about themselves off the user's screen."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nbtools.patching import Patch

# An image processor that runs on Pillow, and a Flan-T5 whose config wrongly calls its head tied.
_HARMLESS = ("requires torchvision (not installed); falling back", "so we will NOT tie them")

NO_BARS = Patch("transformers.utils.logging._tqdm_active", False, "Its bars stay in a notebook. Downloads keep theirs.")


@contextmanager
def quiet(name: str) -> Iterator[None]:
    """torch warns about torchvision's absence, its own deprecated calls, and faults that it goes on to raise."""
    logger = logging.getLogger(name)
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def without_harmless_remarks() -> Iterator[None]:
    """transformers' other warnings still reach the user."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in _HARMLESS)

    with ExitStack() as undo:
        for handler in logging.getLogger("transformers").handlers:
            undo.callback(handler.removeFilter, is_wanted)
            handler.addFilter(is_wanted)
        yield
