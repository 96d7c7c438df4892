"""The workbench's tabs. A panel takes the shared state, and its `draw` method returns a tree of elements."""
