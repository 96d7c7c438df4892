"""An exception in a callback goes to a log that nobody has open, so a widget shows it itself."""

from __future__ import annotations

from nbtools.base.errors import Error, summarize_error
from nbtools.render.page import printable


def message_of(error: BaseException) -> str:
    return printable(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {summarize_error(error)}")
