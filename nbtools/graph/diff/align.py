"""Pairing two outlines: from the interface inwards, then from the weights, then inside what is still apart."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from nbtools.graph.diff.matching import Evidence, Matcher, Pair, grouped, unique_pairs
from nbtools.graph.diff.outline import Outline
from nbtools.graph.diff.regions import Region, stretches
from nbtools.graph.diff.vertex import Slot, Source, Vertex


def align(old: Outline, new: Outline) -> None:
    """Set `partner` on the vertices that the two sides have in common."""
    matcher = Matcher()
    for pair in (
        *_port_pairs(old.inputs, new.inputs),
        *_port_pairs(old.outputs, new.outputs),
        *unique_pairs(old.functions, new.functions, lambda function: function.op),
    ):
        matcher.pair(*pair)
    matcher.grow(Evidence.ENCLOSED)
    _pair_dead_ends(matcher, old, new)

    # A weight that moved far was probably swapped with another, so its neighbours get their say first.
    anchors = unique_pairs(_with_weights(old), _with_weights(new), lambda vertex: vertex.label)
    for batch in (_in_order(anchors), anchors):
        for pair in batch:
            matcher.pair(*pair)
        matcher.grow()

    _pair_by_sources(matcher, old, new, lambda vertex: (vertex.label, vertex.sources))
    _pair_by_sources(matcher, old, new, lambda vertex: (vertex.role, _data_sources(vertex)))
    for key in (_neighbourhood, lambda vertex: vertex.label):
        for stretch in stretches(old, new):
            _resynchronize(matcher, stretch, key)
    for stretch in stretches(old, new):
        if [vertex.role for vertex in stretch.removed] == [vertex.role for vertex in stretch.added]:
            for pair in zip(stretch.removed, stretch.added, strict=True):
                matcher.pair(*pair)


def _port_pairs(old: Sequence[Vertex], new: Sequence[Vertex]) -> list[Pair]:
    """By name. Those left over were renamed if they kept their position and their element type."""
    by_name = grouped(new, lambda port: port.value and port.value.name)
    pairs = [(port, same.pop(0)) for port in old if (same := by_name.get(port.value and port.value.name))]
    named = {port for pair in pairs for port in pair}
    return pairs + [
        (a, b)
        for a, b in zip(old, new, strict=False)
        if a not in named and b not in named and a.value and b.value and a.value.dtype == b.value.dtype
    ]


def _pair_dead_ends(matcher: Matcher, old: Outline, new: Outline) -> None:
    """No walk from the outputs reaches a node whose result is unused."""
    ends = [[vertex for vertex in _loose(side.vertices) if not vertex.uses] for side in (old, new)]
    if not all(ends):
        return
    surroundings = _surroundings(old) | _surroundings(new)
    for key in (surroundings.__getitem__, lambda vertex: vertex.meaning):
        others = grouped(_loose(ends[1]), key)
        for shared, found in grouped(_loose(ends[0]), key).items():
            for end in found:
                candidates = others.get(shared, [])
                while candidates and not end.partner:
                    matcher.pair(end, candidates.pop())
                matcher.grow(Evidence.ENCLOSED)


def _surroundings(outline: Outline) -> dict[Vertex, int]:
    """A hash that tells equal computations apart by who else uses their parts."""
    below: dict[Vertex, int] = {}
    for vertex in reversed(outline.vertices):
        below[vertex] = hash((vertex.meaning, sum(hash((use.slot, below.get(use.vertex))) for use in vertex.uses)))
    around: dict[Vertex, int] = {}
    for vertex in outline.vertices:
        above = frozenset((slot, around.get(source.vertex)) for slot, source in vertex.sources.items())
        around[vertex] = hash((0 if vertex.partner else below[vertex], vertex.label, above))
    return around


def _loose(vertices: Iterable[Vertex]) -> list[Vertex]:
    return [vertex for vertex in vertices if vertex.is_loose]


def _with_weights(outline: Outline) -> list[Vertex]:
    return [vertex for vertex in _loose(outline.vertices) if vertex.has_weights]


def _in_order(pairs: Sequence[Pair]) -> list[Pair]:
    """The most pairs that lie in the same order of depth on both sides: a longest increasing subsequence."""
    depths: list[int] = []
    ends: list[Pair] = []
    previous: dict[Pair, Pair | None] = {}
    for pair in sorted(pairs, key=lambda pair: (pair[0].depth, pair[1].depth)):
        length = bisect_right(depths, pair[1].depth)
        previous[pair] = ends[length - 1] if length else None
        depths[length : length + 1], ends[length : length + 1] = [pair[1].depth], [pair]
    chain, last = [], ends[-1] if ends else None
    while last:
        chain.append(last)
        last = previous[last]
    return chain[::-1]


def _pair_by_sources(
    matcher: Matcher, old: Outline, new: Outline, describe: Callable[[Vertex], tuple[int, Mapping[Slot, Source]]]
) -> None:
    """Pair what reads the same vertices, also where twins left the choice open."""

    def key(vertex: Vertex, is_old: bool = False) -> Hashable:
        kind, sources = describe(vertex)
        read = ((slot, above.partner if is_old else above, output) for slot, (above, output) in sources.items())
        return kind, frozenset(read)

    waiting = grouped((vertex for vertex in reversed(_loose(new.vertices)) if describe(vertex)[1]), key)
    for vertex in _loose(old.vertices):
        candidates = waiting.get(key(vertex, is_old=True), [])
        while candidates and not vertex.partner:
            matcher.pair(vertex, candidates.pop())
        matcher.grow()


def _data_sources(vertex: Vertex) -> dict[Slot, Source]:
    """A `Reshape` is still the same node once its computed shape has become a constant."""
    data = {slot: source for slot, source in vertex.sources.items() if not source.vertex.is_plumbing}
    return {} if vertex.has_weights else data


def _neighbourhood(vertex: Vertex) -> Hashable:
    above = frozenset((slot, source.vertex.label) for slot, source in vertex.sources.items())
    return vertex.label, above, frozenset(use.vertex.label for use in vertex.uses)


def _resynchronize(matcher: Matcher, stretch: Region, key: Callable[[Vertex], Hashable]) -> None:
    """Walk down both sides, and resume at the first vertex that both have shown, as a text diff does."""
    starts: Sequence[int] = (0, 0)
    while found := _first_in_common((stretch.removed, stretch.added), starts, key):
        matcher.pair(stretch.removed[found[0]], stretch.added[found[1]])
        matcher.grow()
        starts = found


def _first_in_common(
    sides: Sequence[Sequence[Vertex]], starts: Sequence[int], key: Callable[[Vertex], Hashable]
) -> tuple[int, int] | None:
    seen: tuple[dict[Hashable, int], dict[Hashable, int]] = ({}, {})
    for step in zip_longest(*map(_unpaired_positions, sides, starts)):
        for side, position in enumerate(step):
            if position is not None:
                seen[side].setdefault(shared := key(sides[side][position]), position)
                if shared in seen[1 - side]:
                    return seen[0][shared], seen[1][shared]
    return None


def _unpaired_positions(vertices: Sequence[Vertex], start: int) -> Iterator[int]:
    return (position for position in range(start, len(vertices)) if not vertices[position].partner)
