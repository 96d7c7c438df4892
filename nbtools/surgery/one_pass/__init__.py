"""Surgeries for models of one pass, which spare them the tokens that no result needs."""
