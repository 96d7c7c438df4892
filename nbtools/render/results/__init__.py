"""The functions that describe each result as a `Page`. Every module here is imported, which registers its functions."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
