"""Compare an export with the unpatched PyTorch model."""
