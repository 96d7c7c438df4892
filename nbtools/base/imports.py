"""Slow imports that an interrupt cannot spoil."""

from __future__ import annotations

import importlib
import sys
import threading
from contextlib import suppress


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
