"""The model card of a saved folder, and its programs for plain ONNX Runtime."""
