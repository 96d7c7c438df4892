"""ONNX Runtime's quantization and float16 tools, imported without changing how the user's program logs."""

from __future__ import annotations

import importlib
import logging
from functools import cache
from typing import Any

from nbtools.base.imports import preload


@cache
def tool(name: str) -> Any:
    """The module `onnxruntime.<name>`. What it adds to `sys.path` has to stay, since its siblings import by that."""
    handlers, level = list(logging.root.handlers), logging.root.level
    try:
        preload(f"onnxruntime.{name}")
        return importlib.import_module(f"onnxruntime.{name}")
    finally:
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)
