"""Import ONNX Runtime's quantization and float16 tools, which reconfigure the root logger when they load."""

from __future__ import annotations

import importlib
import logging
from functools import cache
from typing import Any

from nbtools.base.imports import preload


@cache
def import_ort_tool(name: str) -> Any:
    """Import `onnxruntime.<name>`, and restore the root logger.

    What the module adds to `sys.path` has to stay, since its siblings import each other through that.
    """
    handlers, level = list(logging.root.handlers), logging.root.level
    try:
        preload(f"onnxruntime.{name}")
        return importlib.import_module(f"onnxruntime.{name}")
    finally:
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)
