"""transformers' own `generate`, over ONNX Runtime."""
