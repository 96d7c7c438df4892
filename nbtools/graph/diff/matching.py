"""Growing a pairing of vertices outwards from the pairs that are known, the surest candidates first."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import IntEnum
from typing import TypeVar

from nbtools.graph.diff.vertex import Use, Vertex

T = TypeVar("T")
Pair = tuple[Vertex, Vertex]


class Evidence(IntEnum):
    """Why two vertices of one operator may be the same vertex, from the strongest reason to the weakest."""

    IDENTICAL = 0  # Equal labels, and either all their sources or all their users are paired.
    ENCLOSED = 1  # Labels differ, but the graph agrees on both sides of them.
    ADJACENT = 2  # Equal labels, and some neighbour is paired.
    EDITED = 3  # Labels differ, and the graph agrees on one side.


class Matcher:
    """Each new pair votes for the pairs of its neighbours. The result is left in `Vertex.partner`."""

    def __init__(self) -> None:
        self._from_above: Counter[Pair] = Counter()
        self._from_below: Counter[Pair] = Counter()
        self._candidates: list[deque[Pair]] = [deque() for _ in Evidence]

    def pair(self, old: Vertex, new: Vertex) -> None:
        if old.partner or new.partner:
            return
        old.partner, new.partner = new, old
        for old_source, new_source in _corresponding_sources(old, new):
            self._vote(self._from_below, old_source, new_source)
        for old_user, new_user in _corresponding_users(old, new):
            self._vote(self._from_above, old_user, new_user)

    def grow(self, weakest: Evidence = Evidence.EDITED) -> None:
        queues = self._candidates[: weakest + 1]
        while queue := next(filter(None, queues), None):
            self.pair(*queue.popleft())

    def _vote(self, votes: Counter[Pair], old: Vertex, new: Vertex) -> None:
        if old.partner or new.partner or old.role != new.role or old.is_port:
            return
        votes[old, new] += 1
        if (evidence := self._evidence(old, new)) is not None:
            self._candidates[evidence].append((old, new))

    def _evidence(self, old: Vertex, new: Vertex) -> Evidence | None:
        above, below = self._from_above[old, new], self._from_below[old, new]
        all_above = 0 < above == len(old.sources) == len(new.sources)
        all_below = 0 < below == len(old.uses) == len(new.uses)
        # Two projections that swapped weights also look as if they had swapped places. Their modules tell which.
        same_place = old.module == new.module or not (old.module and new.module)
        if old.label == new.label and same_place and (all_above or all_below):
            return Evidence.IDENTICAL
        if (all_above and below) or (all_below and (above or old.skeleton == new.skeleton)):
            return Evidence.ENCLOSED
        if old.label == new.label:
            return Evidence.ADJACENT if same_place else Evidence.EDITED
        return Evidence.EDITED if all_above or all_below else None


def _corresponding_sources(old: Vertex, new: Vertex) -> Iterator[Pair]:
    """Those in the same slot, and then equal ones that changed slots."""
    old_rest, new_rest = dict(old.sources), dict(new.sources)
    for slot, source in old.sources.items():
        if (other := new.sources.get(slot)) and other.vertex.role == source.vertex.role:
            yield source.vertex, other.vertex
            del old_rest[slot], new_rest[slot]
    if old_rest and new_rest:
        moved = unique_pairs(old_rest.values(), new_rest.values(), lambda source: source.vertex.label)
        yield from ((source.vertex, other.vertex) for source, other in moved)


def _corresponding_users(old: Vertex, new: Vertex) -> Iterator[Pair]:
    """The unpaired users of two paired vertices, wherever one test or the next leaves no choice."""
    old_uses, new_uses = ([use for use in vertex.uses if not use.vertex.partner] for vertex in (old, new))
    for test in _USER_TESTS:
        if not (old_uses and new_uses):
            return
        found = dict(unique_pairs(old_uses, new_uses, test))
        yield from ((old_use.vertex, new_use.vertex) for old_use, new_use in found.items())
        taken = set(found.values())
        old_uses, new_uses = [use for use in old_uses if use not in found], [u for u in new_uses if u not in taken]


_USER_TESTS: tuple[Callable[[Use], Hashable], ...] = (
    lambda use: (use.output, use.slot, use.vertex.label),
    lambda use: (use.output, use.slot, use.vertex.label, use.vertex.module),
    lambda use: (use.output, use.slot, use.vertex.role),
    lambda use: (use.output, use.slot, use.vertex.role, use.vertex.module),
    lambda use: (use.output, use.vertex.label),
)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def unique_pairs(old: Iterable[T], new: Iterable[T], key: Callable[[T], Hashable]) -> list[tuple[T, T]]:
    """The items whose key occurs exactly once on each side, in the order of `old`."""
    others = grouped(new, key)
    return [
        (found[0], others[shared][0])
        for shared, found in grouped(old, key).items()
        if len(found) == 1 and len(others.get(shared, ())) == 1
    ]
