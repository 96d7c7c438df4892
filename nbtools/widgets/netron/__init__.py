"""Netron in a sandboxed iframe. Its graphs come over the widget's comm channel, or from an offline HTML file."""
