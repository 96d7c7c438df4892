"""Run graphs so that any of their values can be fetched afterwards, without holding them all.

`segments` cuts a graph into short runs of nodes, `graph_run` runs those and keeps only what crosses from one to the
next, and `recorder` puts that behind an `Engine`, so that any call of a task can be recorded.
"""
