"""sentence-transformers models."""
