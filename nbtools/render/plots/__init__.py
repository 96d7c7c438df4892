"""Results as matplotlib figures. None touches pyplot, so a figure shows once and is freed like any object."""

from nbtools.render.plots.parity import parity_figure as figure_of

__all__ = ["figure_of"]
