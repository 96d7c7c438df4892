"""The numbers that a view shows beside a graph: summaries, heat maps and overlays. Nothing here runs a model."""
