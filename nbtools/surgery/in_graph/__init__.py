"""What the surgeries share that put a whole generation into one graph."""

from nbtools.surgery.in_graph.assembly import can_generate, finish, saved_settings

__all__ = ["can_generate", "finish", "saved_settings"]
