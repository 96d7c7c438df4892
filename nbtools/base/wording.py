"""Format counts and sizes for messages."""

from __future__ import annotations


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 node` or `1,024 nodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    """Format a size in decimal units, such as `90.3 MB`."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
