"""Take a transformers model to verified, fast ONNX, one visible and undoable step at a time."""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

from nbtools.base import display as _display
from nbtools.base.errors import Error

if TYPE_CHECKING:
    from nbtools import surgery, widgets
    from nbtools.models.registry import tiny
    from nbtools.patching import Patch
    from nbtools.session.exporting import export, stepwise
    from nbtools.session.opening import diff, load, view
    from nbtools.session.session import Session
    from nbtools.widgets.workbench import workbench

# ONNX Runtime would otherwise keep a device id and a store of events in the user's home, and upload them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_display.install(
    text="nbtools.render:to_text",
    html="nbtools.render:to_html",
    figure="nbtools.render.plots:draw_figure",
    widget="nbtools.widgets.netron.widget:NetronWidget",
    document="nbtools.widgets.offline:document",
    traceback="nbtools.widgets.tracebacks:fold_traceback",
)

# Resolved on first use, so that `import nbtools` stays quick and does not import torch.
_LAZY = {
    "Patch": "nbtools.patching:Patch",
    "Session": "nbtools.session.session:Session",
    "diff": "nbtools.session.opening:diff",
    "export": "nbtools.session.exporting:export",
    "load": "nbtools.session.opening:load",
    "stepwise": "nbtools.session.exporting:stepwise",
    "surgery": "nbtools.surgery:",
    "tiny": "nbtools.models.registry:tiny",
    "view": "nbtools.session.opening:view",
    "widgets": "nbtools.widgets:",
    "workbench": "nbtools.widgets.workbench:workbench",
}

__all__ = [
    "Error",
    "Patch",
    "Session",
    "diff",
    "export",
    "load",
    "stepwise",
    "surgery",
    "tiny",
    "view",
    "widgets",
    "workbench",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'nbtools' has no attribute {name!r}")
    if _LAZY[name].partition(":")[0] in sys.modules:
        return pkgutil.resolve_name(_LAZY[name])
    from nbtools.base.interpreter import importing_without_collections

    with importing_without_collections():
        return pkgutil.resolve_name(_LAZY[name])


def __dir__() -> list[str]:
    return __all__
