"""Export a PyTorch model to a verified bundle. `pipeline.py` runs the stages: loading, tracing and verification."""
