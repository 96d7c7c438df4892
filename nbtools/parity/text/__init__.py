"""Parity for a model that generates text."""
