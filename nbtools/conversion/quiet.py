"""Hide the log messages, warnings and progress bars of other libraries that a user can do nothing about."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from nbtools.compat.transformers_models import PROGRESS_BARS_FLAG
from nbtools.patching import Patch

NO_BARS = Patch(PROGRESS_BARS_FLAG, False, "Finished bars would clutter a notebook. Downloads keep theirs.")


@contextmanager
def quiet(name: str, lowest_shown: int = logging.ERROR) -> Iterator[None]:
    """Hide the warnings of the logger `name`, and every `FutureWarning`.

    torch warns that torchvision is absent, about its own deprecated calls, and about errors that it then raises anyway.
    """
    logger = logging.getLogger(name)
    level = logger.level
    try:
        logger.setLevel(lowest_shown)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
