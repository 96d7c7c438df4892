"""Read, write, analyse, compare and view ONNX graphs. Nothing here knows which kind of model a graph holds."""

from nbtools.base import display

# `view` is built on `diff`, so `Diff.view()` reaches it through the display hook.
display.install(comparison="nbtools.graph.view:Comparison")
