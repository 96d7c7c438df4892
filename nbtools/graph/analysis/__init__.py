"""Analyse a graph: its shapes, dtypes, weight sizes, module boundaries, linear layers and attention."""
