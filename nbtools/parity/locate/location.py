"""The result of `locate`: where a graph first differs from its reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import onnx_ir as ir

from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import common_module, module_of
from nbtools.graph.values import name_of
from nbtools.graph.view import View

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PYTORCH = "PyTorch"


def name_node(node: ir.Node) -> str:
    """Return the node's name, or that of its output if it has none of its own."""
    is_unique = node.name and all(other is node or other.name != node.name for other in node.graph or ())
    return str(node.name) if is_unique else next(name_of(value) for value in node.outputs if value.name)


@dataclass(frozen=True)
class Depth:
    """The error at the output of one module call, or against another graph at that of one node.

    Attributes:
        module: The module's path.
        error: The relative error of its output, at the position where that is largest.
        node: The node's name, in a comparison with another graph.
    """

    module: str
    error: float
    node: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Location(Displayable):
    """Where a graph first differs from PyTorch or from another graph, or else where it first gives a NaN or infinity.

    Attributes:
        node: The name of the first node that departs. Against PyTorch it is the node of `source`.
        first_nan: The name of the node where a NaN or an infinity arises, or `None`. Only a search without PyTorch
            looks for one.
        module: The path of the smallest module that must hold the fault. It is "" for the top module.
        source: The line of PyTorch code, as `package/file.py:12: code`.
        part: The name of the graph that holds the fault.
        first: The first output that differs. It is that of `module`, unless the fault lies earlier, where no output
            shows.
        depths: The error of each module whose output the graph computes, in the order in which PyTorch finishes them.
        allowed: The relative error above which an output counts as different.
        bundle: The graphs that were examined.
        op_type: The operator of `node`.
        reference: What the graph departs from. It is empty if only a NaN or an infinity was found.
        non_finite: A sentence on `first_nan`.
        show: Opens a view with the numbers of the run that was searched, at `node=` of `part=`.
    """

    module: str
    source: str
    part: str
    first: Depth | None
    depths: tuple[Depth, ...]
    allowed: float
    bundle: Bundle
    node: str
    op_type: str
    reference: str = PYTORCH
    first_nan: str | None = None
    non_finite: str = ""
    show: Callable[..., View] | None = None

    @property
    def is_by_module(self) -> bool:
        """Whether the search compared PyTorch's modules, and not a graph's nodes."""
        return self.reference == PYTORCH

    def plot(self) -> Figure:
        """Plot the error of each module's output against its depth.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self)
        return figure

    def view(self, module: str | None = None) -> View:
        """Show the faulty node or module in Netron. If a fusion has taken a module's nodes, show the one around it.

        Args:
            module: The path of another module to show, such as one of the `depths`, or the node of one.

        Returns:
            A `View`, which a notebook displays.
        """
        if not isinstance(module, str | None):
            raise Error(f"view() takes the path of a module, such as {self.module!r}, not {module!r:.40}.")
        if not self.is_by_module and module in (None, self.node, *(depth.node for depth in self.depths)):
            return (self.show or partial(View, self.bundle))(node=module or self.node, part=self.part)
        if module not in (None, self.module, *(depth.module for depth in self.depths)):
            return View(self.bundle, module)
        wanted = self.module if module is None else module
        nodes = ((part, node) for part in (self.part, *self.bundle) for node in self.bundle[part].graph.all_nodes())
        candidates = ((part, common_module([wanted, module_of(node)])) for part, node in nodes)
        part, shown = max(candidates, key=lambda candidate: len(candidate[1]))
        return View(self.bundle, shown or None, part=part)
