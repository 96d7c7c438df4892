"""Netron in a sandboxed frame, fed over the widget channel or from an offline file."""
