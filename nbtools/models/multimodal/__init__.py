"""Decoders whose prompts may hold images or audio."""
