"""MusicGen: its export, forward pass, generation, verification and parity."""
