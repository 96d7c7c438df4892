"""Rank modules by their sensitivity to a lossy step, and find the cheapest repair."""
