"""Run a bundle's graphs on ONNX Runtime: single passes, and a decoder with its caches. Nothing here needs torch."""
