"""Parity in each task's own terms, for the models that do not generate text."""
