"""A whole generation as one call of ONNX Runtime's `BeamSearch`, `GreedySearch` or `Sampling`."""

from nbtools.surgery.in_graph.search_op import running as running
from nbtools.surgery.in_graph.search_op.definition import generation_op

__all__ = ["generation_op"]
