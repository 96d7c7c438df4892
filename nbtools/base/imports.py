"""Import slow packages safely, and check for optional ones."""

from __future__ import annotations

import importlib
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec

from nbtools.base.errors import Error


def preload(module: str) -> None:
    """Import `module` so that Ctrl-C cannot leave it half loaded. Call this before a slow `import` in a function.

    An interrupted import leaves its package broken until the kernel restarts. So it runs in a thread, and an interrupt
    only ends the wait for that.
    """

    def load() -> None:
        # The caller's own `import` raises the error again.
        with suppress(Exception):
            importlib.import_module(module)

    if module not in sys.modules:
        loader = threading.Thread(target=load)
        loader.start()
        loader.join()


def require(package: str, extra: str, purpose: str) -> None:
    """Raise an error that says how to install `package`, by itself or as the `extra`, if it is missing."""
    if find_spec(package.replace("-", "_")) is None:
        raise Error(
            f"{purpose} needs the package {package}, which is not installed. Run `pip install {package}`, or "
            f'`pip install ".[{extra}]"` in the folder of nbtools, and restart the kernel.'
        )
