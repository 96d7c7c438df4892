"""Surgeries that change the layout of the KV cache."""
