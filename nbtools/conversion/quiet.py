"""Keeps the libraries' talk about themselves off the user's screen."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from nbtools.patching import Patch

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
