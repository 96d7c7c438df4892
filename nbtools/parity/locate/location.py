"""Where a graph first departs from PyTorch."""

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
    """One call of a module whose output the graph also computes."""

    module: str
    error: float
    """Relative, at the position where it is largest."""


@dataclass(frozen=True, eq=False, repr=False)
class Location(Displayable):
    module: str
    """The smallest module that must hold the fault. It is empty for the top one."""
    source: str
    """The line of PyTorch code, as `package/file.py:12: code`."""
    part: str
    first: Depth | None
    """The first output that departs. It is that of `module` unless the fault lies before it, out of sight."""
    depths: tuple[Depth, ...]
    """In the order in which PyTorch finishes the modules."""
    allowed: float
    bundle: Bundle

    def plot(self) -> Figure:
        """The error of each module's output, against depth."""
        figure: Figure = present("figure", self)
        return figure

    def view(self, module: str | None = None) -> View:
        """Netron on the fault, or on another of the `depths`. If a fusion took its nodes, on the module around it."""
        if not isinstance(module, str | None):
            raise Error(f"view() takes the path of a module, such as {self.module!r}, not {module!r:.40}.")
        if module not in (None, self.module, *(depth.module for depth in self.depths)):
            return View(self.bundle, module)
        wanted = self.module if module is None else module
        nodes = ((part, node) for part in (self.part, *self.bundle) for node in self.bundle[part].graph.all_nodes())
        places = ((part, common_module([wanted, module_of(node)])) for part, node in nodes)
        part, shown = max(places, key=lambda place: len(place[1]))
        return View(self.bundle, shown or None, part=part)
