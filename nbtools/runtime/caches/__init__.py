"""The state that a decoder keeps between steps, in each of its layouts."""
