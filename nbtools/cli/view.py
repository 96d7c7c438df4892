"""`nbtools view`: show an ONNX file or a saved folder in the browser, with no notebook."""

from __future__ import annotations

from nbtools.session import opening
from nbtools.widgets.server import serve


def run(file: str, port: int, no_browser: bool) -> bool:
    """Open `file`, and serve its view until Ctrl-C."""
    view = opening.view(file)
    serve(lambda: view, file, port, opens_browser=not no_browser)
    return True
