"""The story of putting graphs into one that generates. Matched node by node, the two sides would only look jumbled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from nbtools.graph.diff.story import Change, Diff
from nbtools.graph.values import name_of, required_inputs

Parts = Mapping[str, ir.Model]

_SEARCHES = ("Loop", "BeamSearch", "GreedySearch", "Sampling")


def inside(parts: Parts) -> Parts:
    """A bundle knows which graphs its single file was made from."""
    return getattr(parts, "inside", parts)


def is_single_file(parts: Parts) -> bool:
    return inside(parts) is not parts


def is_a_new_search(before: Parts, after: Parts) -> bool:
    """Two searches of one form take the same inputs, and compare well node by node."""
    return is_single_file(after) and not (is_single_file(before) and _input_names(before) == _input_names(after))


def _input_names(parts: Parts) -> set[str]:
    return {name_of(value) for model in parts.values() for value in model.graph.inputs}


def into_a_single_file(before: Parts, after: Parts, compare: Callable[[Parts, Parts], Diff]) -> Diff:
    """What changed in the graphs before they went in, and then the search around them."""
    ((part, model),) = after.items()
    earlier = []
    for change in compare(inside(before), inside(after)).changes:
        # A single file holds copies of these nodes, so they cannot be pointed at there.
        removed = () if is_single_file(before) else change.removed
        if removed or change.kind != "plumbing":
            own_part = change.part if len(before) > 1 else part
            earlier.append(replace(change, part=own_part, removed=removed, added=(), changed=()))
    search = [replace(change, part=part) for change in _search(list(inside(after)), model.graph)]
    return Diff(before, after, [*earlier, *search])


def _search(parts: list[str], graph: ir.Graph) -> Iterator[Change]:
    searches = [node for node in graph if node.op_type in _SEARCHES]
    form = " and ".join(dict.fromkeys(node.op_type for node in searches))
    yield Change("rewrite", f"{' and '.join(parts)} -> one graph that generates, by {form}", added=searches)
    required = required_inputs(graph)
    optional = [value for value in graph.inputs if value not in required]
    for title, values in (("inputs", required), ("optional inputs", optional), ("outputs", graph.outputs)):
        if values:
            yield Change("interface", f"{title} are now {', '.join(map(name_of, values))}")
