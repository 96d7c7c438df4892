"""Searches with little work between two steps, for the calls that need nothing else of transformers' loop.

Each step pushes the interpreter out of the processor's caches, so that loop costs 3 to 6 ms a token. transformers
still prepares the call and runs the prompt, and its loop is what the tests compare these with.
"""
