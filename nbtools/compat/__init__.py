"""The private and fast-changing names of torch, transformers and ONNX Runtime. Nothing else uses one."""
