"""A result as text, HTML or a matplotlib figure."""

import importlib
import pkgutil

from nbtools.render.html import to_html
from nbtools.render.text import to_text

__all__ = ["to_html", "to_text"]

# Each module registers how its results read. Plots stay out, because matplotlib is slow to import.
for _module in pkgutil.iter_modules(__path__):
    if not _module.ispkg:
        importlib.import_module(f"{__name__}.{_module.name}")
