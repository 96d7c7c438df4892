"""The public entry points, and the session with its history."""
