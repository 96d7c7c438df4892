"""Which of the unpaired vertices belong together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nbtools.graph.diff.matching import unique_pairs
from nbtools.graph.diff.outline import Outline
from nbtools.graph.diff.vertex import Constant, Slot, Source, Vertex

_REARRANGING = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class Mismatch(NamedTuple):
    """A slot through which a vertex and its partner do not read the same thing."""

    user: Vertex
    slot: Slot
    old: Source | Constant | None
    new: Source | Constant | None

    @property
    def loose_ends(self) -> list[Vertex]:
        return [end.vertex for end in (self.old, self.new) if isinstance(end, Source) and end.vertex.is_loose]


@dataclass(eq=False)
class Region:
    """Vertices in order of depth, and the slots through which the unchanged graph reads them."""

    removed: list[Vertex] = field(default_factory=list)
    added: list[Vertex] = field(default_factory=list)
    exits: list[Mismatch] = field(default_factory=list)


def mismatches(old: Vertex) -> Iterator[Mismatch]:
    if new := old.partner:
        for slot in dict.fromkeys(old.slots() + new.slots()):
            before, after = old.operand(slot), new.operand(slot)
            if not _same(before, after):
                yield Mismatch(old, slot, before, after)


def _same(old: Source | Constant | None, new: Source | Constant | None) -> bool:
    if isinstance(old, Source) and isinstance(new, Source):
        return old.vertex.partner is new.vertex and old.output == new.output
    if isinstance(old, Constant) and isinstance(new, Constant):
        return old.content == new.content
    return False


def stretches(old: Outline, new: Outline) -> list[Region]:
    """Each connected piece of the old graph with the piece that stands in its place."""
    partition = _Partition(old, new)
    for vertex in (*partition.removed, *partition.added):
        for user in _loose_users(vertex):
            partition.join(vertex, user)
    return partition.regions()


def rewrites(old: Outline, new: Outline) -> list[Region]:
    """The stretches, cut wherever both sides are known to compute the same value, so that each holds one rewrite."""
    partition = _Partition(old, new)
    uses = (_weight_uses(partition.removed), _weight_uses(partition.added))
    for (before, weight), (after, _) in unique_pairs(*uses, lambda use: use[1].content):
        partition.join(before, after)
        # What one matrix is applied to on both sides is one value, so the rewrite above it ends there.
        if weight.tensor.shape.rank() > 1 and (above := _loose_origin(before)) and (other := _loose_origin(after)):
            partition.join(above, other)
        # A product that has gained an operand has taken in the node after it, as a `Gemm` does a residual add.
        if len(after.sources) > len(before.sources) == 1 and len(users := _loose_users(before)) == 1:
            partition.join(before, users[0])
    ends = partition.joined()
    for vertex in reversed((*partition.removed, *partition.added)):
        if vertex not in ends and (user := _only_rewrite_below(vertex, partition)):
            partition.join(vertex, user)
    return partition.regions()


def _weight_uses(vertices: list[Vertex]) -> list[tuple[Vertex, Constant]]:
    return [(vertex, held) for vertex in vertices for held in vertex.constants.values() if held.is_weight]


def _loose_origin(vertex: Vertex) -> Vertex | None:
    """The loose vertex that computes its first input, looking past those that only rearrange it."""
    while (source := vertex.sources.get(0)) and source.vertex.is_loose and source.vertex.depth < vertex.depth:
        vertex = source.vertex
        if vertex.op not in _REARRANGING:
            return vertex
    return None


def _only_rewrite_below(vertex: Vertex, partition: _Partition) -> Vertex | None:
    """Its first user, unless it serves several repeats of a rewrite, as a mask does: it then stands alone."""
    users = _loose_users(vertex)
    regions = len({partition.find(user) for user in users})
    if not users or regions > 2 or regions > len({user.role for user in users}):
        return None
    return min(users, key=lambda user: (user.depth, user.op))


def _loose_users(vertex: Vertex) -> list[Vertex]:
    """Sizes are passed all over a graph, and would tie every rewrite to every other."""
    return [user for _, user, _ in vertex.uses if user.is_loose and user.is_plumbing == vertex.is_plumbing]


class _Partition:
    """Disjoint sets of loose vertices. Two that fill the same slot of a paired vertex start in one set."""

    def __init__(self, old: Outline, new: Outline) -> None:
        self.removed, self.added = ([vertex for vertex in side.vertices if vertex.is_loose] for side in (old, new))
        self._parents: dict[Vertex, Vertex] = {}
        self._exits = [found for user in self._bordering(old) for found in mismatches(user) if found.loose_ends]
        for found in self._exits:
            # Two tensors that give `Shape` the same answer need not be the same tensor.
            if len(found.loose_ends) == 2 and found.user.op != "Shape":
                self.join(*found.loose_ends)

    def _bordering(self, old: Outline) -> list[Vertex]:
        users = {use.vertex for vertex in (*self.removed, *self.added) for use in vertex.uses}
        return [vertex for vertex in old.vertices if vertex in users or vertex.partner in users]

    def find(self, vertex: Vertex) -> Vertex:
        while (parent := self._parents.get(vertex, vertex)) is not vertex:
            self._parents[vertex] = vertex = self._parents.get(parent, parent)
        return vertex

    def join(self, first: Vertex, second: Vertex) -> None:
        root = self.find(second)
        self._parents[self.find(first)] = self._parents[root] = root

    def joined(self) -> set[Vertex]:
        return set(self._parents)

    def regions(self) -> list[Region]:
        regions: dict[Vertex, Region] = {}
        for vertex in self.removed:
            regions.setdefault(self.find(vertex), Region()).removed.append(vertex)
        for vertex in self.added:
            regions.setdefault(self.find(vertex), Region()).added.append(vertex)
        for found in self._exits:
            regions[self.find(found.loose_ends[0])].exits.append(found)
        return list(regions.values())
