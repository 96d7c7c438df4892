"""Group the removed and added nodes into regions that belong together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nbtools.graph.diff.flat_graph import ConstantOperand, DiffNode, FlatGraph, NodeOutput, Slot, find_unique_pairs

_LAYOUT_OPS = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class OperandMismatch(NamedTuple):
    """A slot in which a matched node and its counterpart read different things."""

    user: DiffNode
    slot: Slot
    old: NodeOutput | ConstantOperand | None
    new: NodeOutput | ConstantOperand | None

    @property
    def unmatched_ends(self) -> list[DiffNode]:
        return [end.node for end in (self.old, self.new) if isinstance(end, NodeOutput) and end.node.is_unmatched]


@dataclass(eq=False)
class ChangedRegion:
    """Removed and added nodes that belong together, by depth, and the slots in which matched nodes read them."""

    removed: list[DiffNode] = field(default_factory=list)
    added: list[DiffNode] = field(default_factory=list)
    exits: list[OperandMismatch] = field(default_factory=list)


def find_mismatches(old: DiffNode) -> Iterator[OperandMismatch]:
    if new := old.counterpart:
        for slot in dict.fromkeys(old.slots() + new.slots()):
            before, after = old.operand(slot), new.operand(slot)
            if not _is_same_operand(before, after):
                yield OperandMismatch(old, slot, before, after)


def _is_same_operand(old: NodeOutput | ConstantOperand | None, new: NodeOutput | ConstantOperand | None) -> bool:
    if isinstance(old, NodeOutput) and isinstance(new, NodeOutput):
        return old.node.counterpart is new.node and old.output == new.output
    if isinstance(old, ConstantOperand) and isinstance(new, ConstantOperand):
        return old.content == new.content
    return False


def find_connected_regions(old: FlatGraph, new: FlatGraph) -> list[ChangedRegion]:
    """Group each connected piece of the old graph with the piece of the new graph that replaces it."""
    partition = _DisjointRegions(old, new)
    for node in (*partition.removed, *partition.added):
        for user in _list_unmatched_users(node):
            partition.join(node, user)
    return partition.build_regions()


def find_rewritten_regions(old: FlatGraph, new: FlatGraph) -> list[ChangedRegion]:
    """Find regions that hold one rewrite each, by ending them where both sides compute the same value."""
    partition = _DisjointRegions(old, new)
    uses = (_list_weight_uses(partition.removed), _list_weight_uses(partition.added))
    for (before, weight), (after, _) in find_unique_pairs(*uses, lambda use: use[1].content):
        partition.join(before, after)
        # If both sides apply the same matrix, they apply it to the same value, so the rewrite upstream ends there.
        if (
            weight.tensor.shape.rank() > 1
            and (above := _find_unmatched_producer(before))
            and (other := _find_unmatched_producer(after))
        ):
            partition.join(above, other)
        # A product that gained an operand has absorbed the node after it, as a `Gemm` absorbs a residual add.
        if len(after.sources) > len(before.sources) == 1 and len(users := _list_unmatched_users(before)) == 1:
            partition.join(before, users[0])
    ends = partition.list_joined()
    for node in reversed((*partition.removed, *partition.added)):
        if node not in ends and (user := _find_user_to_join(node, partition)):
            partition.join(node, user)
    return partition.build_regions()


def _list_weight_uses(nodes: list[DiffNode]) -> list[tuple[DiffNode, ConstantOperand]]:
    return [(node, constant) for node in nodes for constant in node.constants.values() if constant.is_weight]


def _find_unmatched_producer(node: DiffNode) -> DiffNode | None:
    """Find the unmatched node that computes the first input, skipping layout operators and casts."""
    while (source := node.sources.get(0)) and source.node.is_unmatched and source.node.depth < node.depth:
        node = source.node
        if node.op not in _LAYOUT_OPS:
            return node
    return None


def _find_user_to_join(node: DiffNode, partition: _DisjointRegions) -> DiffNode | None:
    """Find the user whose region `node` belongs to. A node that feeds many repeats, such as a mask, has none."""
    users = _list_unmatched_users(node)
    regions = len({partition.find(user) for user in users})
    if not users or regions > 2 or regions > len({user.op_key for user in users}):
        return None
    return min(users, key=lambda user: (user.depth, user.op))


def _list_unmatched_users(node: DiffNode) -> list[DiffNode]:
    """List the unmatched users of the same sort, shape or data. Shapes would tie every rewrite to every other."""
    return [user for _, user, _ in node.uses if user.is_unmatched and user.is_shape_op == node.is_shape_op]


class _DisjointRegions:
    """A union-find over unmatched nodes. Two that fill the same slot of a matched node start in one set."""

    def __init__(self, old: FlatGraph, new: FlatGraph) -> None:
        self.removed, self.added = ([node for node in side.nodes if node.is_unmatched] for side in (old, new))
        self._parents: dict[DiffNode, DiffNode] = {}
        self._exits = [
            mismatch
            for user in self._find_bordering_nodes(old)
            for mismatch in find_mismatches(user)
            if mismatch.unmatched_ends
        ]
        for mismatch in self._exits:
            # Two tensors that give `Shape` the same answer need not be the same tensor.
            if len(mismatch.unmatched_ends) == 2 and mismatch.user.op != "Shape":
                self.join(*mismatch.unmatched_ends)

    def _find_bordering_nodes(self, old: FlatGraph) -> list[DiffNode]:
        users = {use.node for node in (*self.removed, *self.added) for use in node.uses}
        return [node for node in old.nodes if node in users or node.counterpart in users]

    def find(self, node: DiffNode) -> DiffNode:
        while (parent := self._parents.get(node, node)) is not node:
            self._parents[node] = node = self._parents.get(parent, parent)
        return node

    def join(self, first: DiffNode, second: DiffNode) -> None:
        root = self.find(second)
        self._parents[self.find(first)] = self._parents[root] = root

    def list_joined(self) -> set[DiffNode]:
        return set(self._parents)

    def build_regions(self) -> list[ChangedRegion]:
        regions: dict[DiffNode, ChangedRegion] = {}
        for node in self.removed:
            regions.setdefault(self.find(node), ChangedRegion()).removed.append(node)
        for node in self.added:
            regions.setdefault(self.find(node), ChangedRegion()).added.append(node)
        for mismatch in self._exits:
            regions[self.find(mismatch.unmatched_ends[0])].exits.append(mismatch)
        return list(regions.values())
