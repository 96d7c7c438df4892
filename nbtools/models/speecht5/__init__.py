"""SpeechT5: its export, generation and parity."""
