"""Save a bundle as a folder and load it again. docs/formats.md describes the format."""
