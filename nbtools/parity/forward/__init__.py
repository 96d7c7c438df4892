"""Parity for a model that does not generate text, in the metric of its task."""
