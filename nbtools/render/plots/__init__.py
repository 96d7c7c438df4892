"""Draw results as matplotlib figures. None uses pyplot, so a figure shows once and is garbage-collected normally."""

import pkgutil
from typing import Any

from nbtools.render.plots.canvas import Plot

# The plotting function of each result, as "module:function". The keys are class names, to avoid importing torch.
_FIGURES = {
    "Benchmark": "timing:plot_benchmark",
    "Blame": "diagnosis:plot_blame",
    "Evaluation": "evaluation:plot_evaluation",
    "Generation": "generation:plot_generation",
    "Generations": "generation:plot_slots",
    "Location": "diagnosis:plot_location",
    "Parity": "parity:plot_parity",
    "Search": "diagnosis:plot_search",
    "Profile": "timing:plot_profile",
}


def draw_figure(result: Any, *options: Any) -> Plot:
    """Plot `result` with the function for its class or the nearest base class."""
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _FIGURES)
    figure: Plot = pkgutil.resolve_name(f"{__name__}.{_FIGURES[name]}")(result, *options)
    return figure
