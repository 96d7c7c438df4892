"""Match the nodes of two graphs.

Matching starts at the inputs and outputs, continues from the nodes with unique weights, and ends inside the regions
that are still unmatched. Each new pair proposes its neighbours, and the surest candidates are taken first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import zip_longest

from nbtools.graph.diff.flat_graph import DiffNode, FlatGraph, NodeOutput, NodeUse, Slot, find_unique_pairs, group_by
from nbtools.graph.diff.regions import ChangedRegion, find_connected_regions

NodePair = tuple[DiffNode, DiffNode]


class MatchStrength(IntEnum):
    """Why two nodes of one operator may be the same node, from the strongest reason to the weakest."""

    IDENTICAL = 0  # Equal signatures, and either all their sources or all their users are paired.
    ENCLOSED = 1  # Signatures differ, but the graphs agree both upstream and downstream.
    ADJACENT = 2  # Equal signatures, and some neighbour is paired.
    EDITED = 3  # Signatures differ, and the graphs agree either upstream or downstream.


class NodeMatcher:
    """Grows a matching outwards from known pairs, each of which votes for pairing its neighbours.

    The result is left in `DiffNode.counterpart`.
    """

    def __init__(self) -> None:
        self._source_votes: Counter[NodePair] = Counter()
        self._user_votes: Counter[NodePair] = Counter()
        self._candidates: list[deque[NodePair]] = [deque() for _ in MatchStrength]

    def pair(self, old: DiffNode, new: DiffNode) -> None:
        """Match two nodes, unless either is matched already, and queue their neighbours as candidates."""
        if old.counterpart or new.counterpart:
            return
        old.counterpart, new.counterpart = new, old
        for old_source, new_source in _pair_sources(old, new):
            self._vote(self._user_votes, old_source, new_source)
        for old_user, new_user in _pair_users(old, new):
            self._vote(self._source_votes, old_user, new_user)

    def grow(self, weakest: MatchStrength = MatchStrength.EDITED) -> None:
        """Match the queued candidates, strongest first, until none of at least the `weakest` strength is left."""
        queues = self._candidates[: weakest + 1]
        while queue := next(filter(None, queues), None):
            self.pair(*queue.popleft())

    def _vote(self, votes: Counter[NodePair], old: DiffNode, new: DiffNode) -> None:
        if old.counterpart or new.counterpart or old.op_key != new.op_key or old.is_interface:
            return
        votes[old, new] += 1
        if (strength := self._rate_match(old, new)) is not None:
            self._candidates[strength].append((old, new))

    def _rate_match(self, old: DiffNode, new: DiffNode) -> MatchStrength | None:
        sources, users = self._source_votes[old, new], self._user_votes[old, new]
        all_sources = 0 < sources == len(old.sources) == len(new.sources)
        all_users = 0 < users == len(old.uses) == len(new.uses)
        # Two projections that swapped weights also look as if they had swapped places. Their modules tell which.
        same_module = old.module == new.module or not (old.module and new.module)
        if old.signature == new.signature and same_module and (all_sources or all_users):
            return MatchStrength.IDENTICAL
        if (all_sources and users) or (all_users and (sources or old.structure_hash == new.structure_hash)):
            return MatchStrength.ENCLOSED
        if old.signature == new.signature:
            return MatchStrength.ADJACENT if same_module else MatchStrength.EDITED
        return MatchStrength.EDITED if all_sources or all_users else None


def _pair_sources(old: DiffNode, new: DiffNode) -> Iterator[NodePair]:
    """Pair the sources of two matched nodes: those in the same slot, and then equal ones that changed slots."""
    old_rest, new_rest = dict(old.sources), dict(new.sources)
    for slot, source in old.sources.items():
        if (other := new.sources.get(slot)) and other.node.op_key == source.node.op_key:
            yield source.node, other.node
            del old_rest[slot], new_rest[slot]
    if old_rest and new_rest:
        moved = find_unique_pairs(old_rest.values(), new_rest.values(), lambda source: source.node.signature)
        yield from ((source.node, other.node) for source, other in moved)


def _pair_users(old: DiffNode, new: DiffNode) -> Iterator[NodePair]:
    """Pair the unmatched users of two matched nodes, wherever one of `_USER_KEYS` leaves no choice."""
    old_uses, new_uses = ([use for use in node.uses if not use.node.counterpart] for node in (old, new))
    for key in _USER_KEYS:
        if not (old_uses and new_uses):
            return
        found = dict(find_unique_pairs(old_uses, new_uses, key))
        yield from ((old_use.node, new_use.node) for old_use, new_use in found.items())
        taken = set(found.values())
        old_uses = [use for use in old_uses if use not in found]
        new_uses = [use for use in new_uses if use not in taken]


_USER_KEYS: tuple[Callable[[NodeUse], Hashable], ...] = (
    lambda use: (use.output, use.slot, use.node.signature),
    lambda use: (use.output, use.slot, use.node.signature, use.node.module),
    lambda use: (use.output, use.slot, use.node.op_key),
    lambda use: (use.output, use.slot, use.node.op_key, use.node.module),
    lambda use: (use.output, use.node.signature),
)


def match_nodes(old: FlatGraph, new: FlatGraph) -> None:
    """Set `counterpart` on the nodes that the two sides have in common."""
    matcher = NodeMatcher()
    for pair in (
        *_pair_interface(old.inputs, new.inputs),
        *_pair_interface(old.outputs, new.outputs),
        *find_unique_pairs(old.functions, new.functions, lambda function: function.op),
    ):
        matcher.pair(*pair)
    matcher.grow(MatchStrength.ENCLOSED)
    _pair_dead_ends(matcher, old, new)

    # A weight that moved far was probably swapped with another, so its neighbours are matched first.
    anchors = find_unique_pairs(_find_weighted_nodes(old), _find_weighted_nodes(new), lambda node: node.signature)
    for batch in (_keep_in_depth_order(anchors), anchors):
        for pair in batch:
            matcher.pair(*pair)
        matcher.grow()

    _pair_by_sources(matcher, old, new, lambda node: (node.signature, node.sources))
    _pair_by_sources(matcher, old, new, lambda node: (node.op_key, _get_data_sources(node)))
    for key in (_neighbourhood_key, lambda node: node.signature):
        for region in find_connected_regions(old, new):
            _resynchronize(matcher, region, key)
    for region in find_connected_regions(old, new):
        if [node.op_key for node in region.removed] == [node.op_key for node in region.added]:
            for pair in zip(region.removed, region.added, strict=True):
                matcher.pair(*pair)


def _pair_interface(old: Sequence[DiffNode], new: Sequence[DiffNode]) -> list[NodePair]:
    """Pair inputs or outputs by name. Those left over count as renamed if they kept their position and dtype."""
    by_name = group_by(new, lambda end: end.value and end.value.name)
    pairs = [(end, same.pop(0)) for end in old if (same := by_name.get(end.value and end.value.name))]
    named = {end for pair in pairs for end in pair}
    return pairs + [
        (a, b)
        for a, b in zip(old, new, strict=False)
        if a not in named and b not in named and a.value and b.value and a.value.dtype == b.value.dtype
    ]


def _pair_dead_ends(matcher: NodeMatcher, old: FlatGraph, new: FlatGraph) -> None:
    """Match the nodes whose results are unused, which no walk from the outputs reaches."""
    ends = [[node for node in _filter_unmatched(side.nodes) if not node.uses] for side in (old, new)]
    if not all(ends):
        return
    contexts = _hash_contexts(old) | _hash_contexts(new)
    for key in (contexts.__getitem__, lambda node: node.value_hash):
        others = group_by(_filter_unmatched(ends[1]), key)
        for shared, found in group_by(_filter_unmatched(ends[0]), key).items():
            for end in found:
                candidates = others.get(shared, [])
                while candidates and not end.counterpart:
                    matcher.pair(end, candidates.pop())
                matcher.grow(MatchStrength.ENCLOSED)


def _hash_contexts(graph: FlatGraph) -> dict[DiffNode, int]:
    """Hash each node with its users, so that equal computations can be told apart by what reads them."""
    below: dict[DiffNode, int] = {}
    for node in reversed(graph.nodes):
        below[node] = hash((node.value_hash, sum(hash((use.slot, below.get(use.node))) for use in node.uses)))
    around: dict[DiffNode, int] = {}
    for node in graph.nodes:
        above = frozenset((slot, around.get(source.node)) for slot, source in node.sources.items())
        around[node] = hash((0 if node.counterpart else below[node], node.signature, above))
    return around


def _filter_unmatched(nodes: Iterable[DiffNode]) -> list[DiffNode]:
    return [node for node in nodes if node.is_unmatched]


def _find_weighted_nodes(graph: FlatGraph) -> list[DiffNode]:
    return [node for node in _filter_unmatched(graph.nodes) if node.has_weights]


def _keep_in_depth_order(pairs: Sequence[NodePair]) -> list[NodePair]:
    """Keep the most pairs whose depths are in the same order on both sides: a longest increasing subsequence."""
    depths: list[int] = []
    ends: list[NodePair] = []
    previous: dict[NodePair, NodePair | None] = {}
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
    matcher: NodeMatcher,
    old: FlatGraph,
    new: FlatGraph,
    describe: Callable[[DiffNode], tuple[int, Mapping[Slot, NodeOutput]]],
) -> None:
    """Match nodes that read the same matched nodes, also where duplicates left the choice open."""

    def key(node: DiffNode, is_old: bool = False) -> Hashable:
        kind, sources = describe(node)
        read = ((slot, above.counterpart if is_old else above, output) for slot, (above, output) in sources.items())
        return kind, frozenset(read)

    waiting = group_by((node for node in reversed(_filter_unmatched(new.nodes)) if describe(node)[1]), key)
    for node in _filter_unmatched(old.nodes):
        candidates = waiting.get(key(node, is_old=True), [])
        while candidates and not node.counterpart:
            matcher.pair(node, candidates.pop())
        matcher.grow()


def _get_data_sources(node: DiffNode) -> dict[Slot, NodeOutput]:
    """Get the sources that carry data, so that a `Reshape` still matches once its shape has become a constant."""
    data = {slot: source for slot, source in node.sources.items() if not source.node.is_shape_op}
    return {} if node.has_weights else data


def _neighbourhood_key(node: DiffNode) -> Hashable:
    above = frozenset((slot, source.node.signature) for slot, source in node.sources.items())
    return node.signature, above, frozenset(use.node.signature for use in node.uses)


def _resynchronize(matcher: NodeMatcher, region: ChangedRegion, key: Callable[[DiffNode], Hashable]) -> None:
    """Walk down both sides, and resume matching at the first node that both have, as a text diff does."""
    starts: Sequence[int] = (0, 0)
    while found := _find_first_common((region.removed, region.added), starts, key):
        matcher.pair(region.removed[found[0]], region.added[found[1]])
        matcher.grow()
        starts = found


def _find_first_common(
    sides: Sequence[Sequence[DiffNode]], starts: Sequence[int], key: Callable[[DiffNode], Hashable]
) -> tuple[int, int] | None:
    seen: tuple[dict[Hashable, int], dict[Hashable, int]] = ({}, {})
    for step in zip_longest(*map(_unpaired_positions, sides, starts)):
        for side, position in enumerate(step):
            if position is not None:
                seen[side].setdefault(shared := key(sides[side][position]), position)
                if shared in seen[1 - side]:
                    return seen[0][shared], seen[1][shared]
    return None


def _unpaired_positions(nodes: Sequence[DiffNode], start: int) -> Iterator[int]:
    return (position for position in range(start, len(nodes)) if not nodes[position].counterpart)
