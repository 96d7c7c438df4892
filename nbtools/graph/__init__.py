"""ONNX graphs as such, with no notion of a model: snapshots, provenance, files, diffs and excerpts."""
