"""Decide what Netron shows of a graph, and where each click leads. All of it runs without a browser.

`index` finds a region of a model, `folding` and `scene` turn it into boxes and edges, and `excerpt` serializes those.
`viewer` holds the navigation state of `model_view` and `comparison`, and `search` finds names. `details`, `attributes`
and `readings` describe the selection, and `shading` colours the boxes. `hosts` says what a view asks of a session.
"""

from nbtools.graph.view.comparison import Comparison
from nbtools.graph.view.details import NodeDetails
from nbtools.graph.view.model_view import View
from nbtools.graph.view.viewer import Viewer

__all__ = ["Comparison", "NodeDetails", "View", "Viewer"]
