"""Decide what Netron shows of a graph, and where each click leads. All of it runs without a browser.

`index` finds a region of a model, `folding` and `scene` turn it into boxes and edges, and `netron_file` serializes
those. `viewer` and `comparison` hold the navigation state, and `details` describes a clicked box.
"""

from nbtools.graph.view.comparison import Comparison
from nbtools.graph.view.details import NodeDetails
from nbtools.graph.view.viewer import View, Viewer

__all__ = ["Comparison", "NodeDetails", "View", "Viewer"]
