"""Utilities that every layer uses: errors, argument checks, paths, registries, progress and the display hook."""
