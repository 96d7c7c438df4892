"""Results as matplotlib figures. None touches pyplot, so a figure shows once and is freed like any object."""

import importlib
import pkgutil
from typing import Any

from nbtools.render.plots.canvas import Plot

# By class name, since importing some of the classes imports torch.
_FIGURES = {
    "Benchmark": "timing:benchmark_figure",
    "Blame": "diagnosis:blame_figure",
    "Generation": "alignment:alignment_figure",
    "Generations": "slots:slots_figure",
    "Location": "diagnosis:location_figure",
    "Parity": "parity:parity_figure",
    "Profile": "timing:profile_figure",
}

# Some modules register how an exhibit is painted.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def figure_of(result: Any, *options: Any) -> Plot:
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _FIGURES)
    figure: Plot = pkgutil.resolve_name(f"{__name__}.{_FIGURES[name]}")(result, *options)
    return figure
