"""Jupyter widgets. They hold no logic of their own: each one draws a library object and forwards clicks to it."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbtools.widgets.pointing import pointer
    from nbtools.widgets.workbench import parity_explorer, stepper, surgery_picker

__all__ = ["parity_explorer", "pointer", "stepper", "surgery_picker"]


def __getattr__(name: str) -> Any:
    """Import a widget on first use, because showing a Netron view needs none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'nbtools.widgets' has no attribute {name!r}")
    return pkgutil.resolve_name(f"nbtools.widgets.{'pointing' if name == 'pointer' else 'workbench'}:{name}")


def __dir__() -> list[str]:
    return __all__
