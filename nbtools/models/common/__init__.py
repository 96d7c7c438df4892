"""What the families build their export plans and tiny models from."""
