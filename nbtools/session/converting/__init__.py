"""What `nbtools convert-generation` needs beyond a session: ready-made decoders, and tests of the written file."""
