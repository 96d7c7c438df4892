"""Live controls for results. They hold no logic: each one draws an object and passes clicks on to it."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

from nbtools.base.errors import Error

if TYPE_CHECKING:
    from nbtools.widgets.pointing import pointer
    from nbtools.widgets.workbench import parity_explorer, stepper, surgery_picker

__all__ = ["parity_explorer", "pointer", "stepper", "surgery_picker"]

# A result's class name, and the widget that is called with it. Both go by name, since some of them import torch.
WIDGETS = {
    "Viewer": "nbtools.widgets.netron.widget:NetronWidget",
}


def __getattr__(name: str) -> Any:
    """The panels are imported on first use, since a view needs none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'nbtools.widgets' has no attribute {name!r}")
    return pkgutil.resolve_name(f"nbtools.widgets.{'pointing' if name == 'pointer' else 'workbench'}:{name}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def widget_for(result: object) -> Any:
    for kind in type(result).__mro__:
        if kind.__name__ in WIDGETS:
            return pkgutil.resolve_name(WIDGETS[kind.__name__])(result)
    raise Error(f"A {type(result).__name__} has no widget. Display it as it is, or print it.")
