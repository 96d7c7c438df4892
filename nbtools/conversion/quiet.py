"""Hide the log messages, warnings and progress bars of other libraries that a user can do nothing about."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nbtools.compat.transformers_models import PROGRESS_BARS_FLAG
from nbtools.patching import Patch

# An image processor that runs on Pillow, and a Flan-T5 whose config wrongly calls its head tied.
_HARMLESS = ("requires torchvision (not installed); falling back", "so we will NOT tie them")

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


@contextmanager
def hide_harmless_warnings() -> Iterator[None]:
    """Hide the warnings of transformers that are known to be harmless. Its others still reach the user."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in _HARMLESS)

    with ExitStack() as undo:
        for handler in logging.getLogger("transformers").handlers:
            undo.callback(handler.removeFilter, is_wanted)
            handler.addFilter(is_wanted)
        yield
