"""The history of a model, and the front doors to it. Opening a file imports no torch; exporting and generating do."""
