"""The result of `locate`: where a graph first differs from PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import common_module, module_of
from nbtools.graph.view import View

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Depth:
    """The error at the output of one module call.

    Attributes:
        module: The module's path.
        error: The relative error of its output, at the position where that is largest.
    """

    module: str
    error: float


@dataclass(frozen=True, eq=False, repr=False)
class Location(Displayable):
    """Where a graph first differs from PyTorch.

    Attributes:
        module: The path of the smallest module that must hold the fault. It is "" for the top module.
        source: The line of PyTorch code, as `package/file.py:12: code`.
        part: The name of the graph that holds the fault.
        first: The first output that differs. It is that of `module`, unless the fault lies earlier, where no output
            shows.
        depths: The error of each module whose output the graph computes, in the order in which PyTorch finishes them.
        allowed: The relative error above which an output counts as different.
        bundle: The graphs that were examined.
    """

    module: str
    source: str
    part: str
    first: Depth | None
    depths: tuple[Depth, ...]
    allowed: float
    bundle: Bundle

    def plot(self) -> Figure:
        """Plot the error of each module's output against its depth.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self)
        return figure

    def view(self, module: str | None = None) -> View:
        """Show the faulty module in Netron. If a fusion has taken its nodes, show the module around it.

        Args:
            module: The path of another module to show, such as one of the `depths`.

        Returns:
            A `View`, which a notebook displays.
        """
        if not isinstance(module, str | None):
            raise Error(f"view() takes the path of a module, such as {self.module!r}, not {module!r:.40}.")
        if module not in (None, self.module, *(depth.module for depth in self.depths)):
            return View(self.bundle, module)
        wanted = self.module if module is None else module
        nodes = ((part, node) for part in (self.part, *self.bundle) for node in self.bundle[part].graph.all_nodes())
        candidates = ((part, common_module([wanted, module_of(node)])) for part, node in nodes)
        part, shown = max(candidates, key=lambda candidate: len(candidate[1]))
        return View(self.bundle, shown or None, part=part)
