"""What the command line needs for the search operators: ready-made decoders, and tests of a written file."""
