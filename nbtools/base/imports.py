"""Slow imports that an interrupt cannot spoil.

Packages that only one family needs.
"""

from __future__ import annotations

import importlib
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec

from nbtools.base.errors import Error


def preload(module: str) -> None:
    """Call it before a slow `import` inside a function.

    An import that is interrupted leaves its package broken until the kernel restarts. So it runs in a thread, where
    it goes on while the interrupt ends the wait for it.
    """

    def load() -> None:
        # The caller's own `import` raises it again.
        with suppress(Exception):
            importlib.import_module(module)

    if module not in sys.modules:
        loader = threading.Thread(target=load)
        loader.start()
        loader.join()


def require(package: str, extra: str, purpose: str) -> None:
    if find_spec(package.replace("-", "_")) is None:
        raise Error(
            f"{purpose} needs the package {package}, which is not installed. Run `pip install {package}`, or "
            f'`pip install ".[{extra}]"` in the folder of nbtools, and restart the kernel.'
        )
