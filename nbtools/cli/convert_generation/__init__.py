"""`nbtools convert-generation`: a drop-in replacement for the `convert_generation` tool of ONNX Runtime."""
