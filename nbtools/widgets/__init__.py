"""Live controls for results. They hold no logic: each one draws an object and passes clicks on to it."""

from __future__ import annotations

import pkgutil
from typing import Any

from nbtools.base.errors import Error

# A result's class name, and the widget that is called with it. Both go by name, since some of them import torch.
WIDGETS = {
    "Viewer": "nbtools.widgets.netron.widget:NetronWidget",
}


def widget_for(result: object) -> Any:
    for kind in type(result).__mro__:
        if kind.__name__ in WIDGETS:
            return pkgutil.resolve_name(WIDGETS[kind.__name__])(result)
    raise Error(f"A {type(result).__name__} has no widget. Display it as it is, or print it.")
