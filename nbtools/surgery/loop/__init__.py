"""The search as a standard ONNX `Loop`."""

from nbtools.surgery.loop import calling as calling
from nbtools.surgery.loop.surgery import generation_loop

__all__ = ["generation_loop"]
