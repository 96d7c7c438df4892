"""Edits of one node, value or constant that the user names, and of a graph's inputs, outputs and opset."""
