"""Results as matplotlib figures. None touches pyplot, so a figure shows once and is freed like any object."""

from typing import Any

from nbtools.parity.result import Parity
from nbtools.render.plots.alignment import alignment_figure
from nbtools.render.plots.canvas import Plot
from nbtools.render.plots.parity import parity_figure


def figure_of(result: Any, row: Any) -> Plot:
    return parity_figure(result, row) if isinstance(result, Parity) else alignment_figure(result, row)
