"""The test cases that default parity runs after its readable samples."""
