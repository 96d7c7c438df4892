"""`nbtools workbench`: open the workbench in the browser, with no notebook."""

from __future__ import annotations

from nbtools.session import opening
from nbtools.widgets.server import serve
from nbtools.widgets.workbench import workbench


def run(file: str | None, port: int, no_browser: bool) -> bool:
    """Serve the workbench until Ctrl-C. It starts on `file`, or else by asking for a model."""
    session = None if file is None else opening.load(file)
    serve(lambda: workbench(session), "nbtools workbench", port, opens_browser=not no_browser)
    return True
