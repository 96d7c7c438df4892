"""Test cases, dummy inputs and metrics, shared by verification and parity."""
