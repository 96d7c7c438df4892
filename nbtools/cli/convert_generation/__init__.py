"""`nbtools convert-generation`: one file that generates, and its tests."""
