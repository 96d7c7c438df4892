"""`generation_loop`: the search as a standard ONNX `Loop`."""

from nbtools.surgery.in_graph.loop.surgery import generation_loop

__all__ = ["generation_loop"]
