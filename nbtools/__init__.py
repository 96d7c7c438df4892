"""Take a transformers model to verified, fast ONNX, one visible and undoable step at a time."""

from __future__ import annotations

import pkgutil
from typing import Any

from nbtools.base import display as _display
from nbtools.base.errors import Error

_display.install(
    text="nbtools.render:to_text",
    html="nbtools.render:to_html",
    figure="nbtools.render.plots:figure_of",
    widget="nbtools.widgets:widget_for",
    document="nbtools.widgets.offline:document",
)

# Resolved on first use, so that `import nbtools` stays quick and does not import torch.
_LAZY: dict[str, str] = {}

__all__ = ["Error"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'nbtools' has no attribute {name!r}")
    return pkgutil.resolve_name(_LAZY[name])


def __dir__() -> list[str]:
    return __all__
