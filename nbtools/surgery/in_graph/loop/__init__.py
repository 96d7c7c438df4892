"""The search as a standard ONNX `Loop`."""

from nbtools.surgery.in_graph.loop import calling as calling
from nbtools.surgery.in_graph.loop.surgery import generation_loop

__all__ = ["generation_loop"]
