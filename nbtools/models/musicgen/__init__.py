"""MusicGen: its export, generation and parity."""
