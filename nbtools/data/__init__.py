"""Model inputs (text, audio, images), built-in samples, dummy inputs, test cases and metrics."""
