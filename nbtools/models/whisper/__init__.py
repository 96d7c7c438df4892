"""Whisper: its export, its generation, and what it needs in a single file."""
