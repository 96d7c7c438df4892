"""Any other model with a plain forward pass."""
