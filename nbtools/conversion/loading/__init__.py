"""Load a model and its processor, and check that they are what the checkpoint describes."""
