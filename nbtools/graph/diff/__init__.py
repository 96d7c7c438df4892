"""Compare two sets of graphs by structure, regardless of names and node order.

`flat_graph` flattens each model and `node_matching` pairs up their nodes. `regions` and `rewrites` then report the
nodes without a counterpart, and `edits` whatever differs between counterparts. Only the matching is heuristic: a poor
match makes the diff longer, and cannot hide a change.
"""

from nbtools.graph.diff.comparison import compare
from nbtools.graph.diff.story import Change, Diff, Group

__all__ = ["Change", "Diff", "Group", "compare"]
