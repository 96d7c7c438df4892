"""Whisper: its export, its own `generate`, and its hooks for the single-file surgeries."""
