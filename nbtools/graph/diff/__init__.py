"""What differs between two sets of graphs, by structure rather than by names or node order.

`outline` flattens each model, `align` pairs up their vertices, and then `edits`, `replacements` and `interface` report
everything that the pairing does not carry over exactly. Only the pairing guesses: a poor guess makes a longer story,
and cannot hide a change.
"""

from nbtools.graph.diff.comparison import compare
from nbtools.graph.diff.story import Change, Diff, Group

__all__ = ["Change", "Diff", "Group", "compare"]
