"""The inputs on which default parity tries a model beyond its readable samples."""
