"""Read and write ONNX files, and refuse those that are damaged or past the limits."""
