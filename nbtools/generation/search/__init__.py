"""Greedy search, sampling and beam search on NumPy arrays, with little work between two decode steps.

Each step evicts the interpreter from the CPU's caches, so transformers' loop costs 3 to 6 ms a token. These searches
take over every call that needs nothing else of that loop. transformers still prepares the call and runs the prefill,
and the tests compare these searches with its loop.
"""
