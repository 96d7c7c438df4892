"""Surgeries on a graph's inputs, outputs, shapes and weights."""
