"""Read-only questions about a graph: its shapes, types, sizes, linear layers and attention."""
