"""`generation_op`: the search as one of ONNX Runtime's operators `BeamSearch`, `GreedySearch` and `Sampling`."""

from nbtools.surgery.in_graph.search_op import running  # noqa: F401 - it registers how generate calls such a file
from nbtools.surgery.in_graph.search_op.surgery import generation_op

__all__ = ["generation_op"]
