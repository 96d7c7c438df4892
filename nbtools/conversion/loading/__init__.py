"""Load a model and its processor as the checkpoint means them."""
