"""ONNX Runtime's quantization and float16 tools, imported without their side effects."""

from __future__ import annotations

import importlib
import logging
import sys
from functools import cache
from typing import Any


@cache
def tool(name: str) -> Any:
    """The module `onnxruntime.<name>`. Importing it configures the root logger and extends `sys.path`."""
    path, handlers, level = list(sys.path), list(logging.root.handlers), logging.root.level
    try:
        return importlib.import_module(f"onnxruntime.{name}")
    finally:
        sys.path[:], logging.root.handlers[:] = path, handlers
        logging.root.setLevel(level)
