"""What Netron shows of a graph, and where a click leads. All of it runs and is tested without a browser."""

from nbtools.graph.view.comparison import Comparison
from nbtools.graph.view.details import NodeDetails
from nbtools.graph.view.single import View
from nbtools.graph.view.viewer import Viewer

__all__ = ["Comparison", "NodeDetails", "View", "Viewer"]
