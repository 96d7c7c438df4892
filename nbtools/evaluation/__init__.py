"""Evaluate a model and its reference on the user's data: the task's own metric, with confidence intervals."""
