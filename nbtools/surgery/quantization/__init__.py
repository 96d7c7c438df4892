"""Surgeries that trade accuracy for bytes or speed."""
