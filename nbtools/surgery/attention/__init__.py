"""Fused attention and the forms of the cache. Each surgery reads attentions as `Site`s, and writes them anew."""
