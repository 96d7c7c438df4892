"""Running graphs on ONNX Runtime, with their caches."""
