"""SpeechT5: its export, forward pass, generation, verification and parity."""
