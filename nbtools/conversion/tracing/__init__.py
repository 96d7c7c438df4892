"""Trace a model with `torch.export`, translate it to ONNX and clean the graph up."""
