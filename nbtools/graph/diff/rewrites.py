"""Describe each region of removed and added nodes as one change, such as "8 nodes -> FastGelu"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbtools.base.wording import format_count
from nbtools.graph.diff.descriptions import (
    collect_node_pairs,
    describe_weight_change,
    find_common_module,
    find_outermost_scope,
    format_tally,
    measure_delta,
)
from nbtools.graph.diff.flat_graph import ConstantOperand, DiffNode, FlatGraph, NodeOutput
from nbtools.graph.diff.regions import ChangedRegion, OperandMismatch, find_rewritten_regions
from nbtools.graph.diff.story import Change
from nbtools.graph.provenance import is_inside
from nbtools.graph.weights import type_of

# Operators that say little about what a region does.
_GENERIC_OPS = frozenset(
    {"Add", "Cast", "Concat", "Identity", "Mul", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)


def describe_rewrites(old: FlatGraph, new: FlatGraph) -> Iterator[tuple[int, Change]]:
    """Yield a change, such as "8 nodes -> FastGelu", for each region of removed and added nodes, with its depth."""
    for region in find_rewritten_regions(old, new):
        yield _find_depth(region), _describe_rewrite(region)


def _find_depth(region: ChangedRegion) -> int:
    """Find the region's depth in the old graph. A region that was only added takes that of its first user."""
    if region.removed:
        return region.removed[0].depth
    return region.exits[0].user.depth if region.exits else region.added[0].depth


def _describe_rewrite(region: ChangedRegion) -> Change:
    nodes = region.removed + region.added
    rewired, folded = _find_rewired_users(region), _find_folded_exits(region)
    dropped, gained = _find_replaced_weights(region, folded)
    remarks = (
        "with other weights" if dropped and gained and region.added else "",
        "with other inputs" if _has_other_inputs(region) else "",
        "folded into a constant" if folded and not region.added else "",
        f"{', '.join(dict.fromkeys(user.title for user in rewired))} rewired" if rewired else "",
    )
    users = [mismatch.user for mismatch in region.exits]
    return Change(
        "plumbing" if all(node.is_shape_op for node in nodes) else "rewrite",
        ", ".join(filter(None, (_format_headline(region), *remarks))),
        module=_choose_module(_drop_outside_node(region.removed), region.added, users),
        scope=find_outermost_scope(nodes),
        removed=[node.ir_node for node in region.removed if node.ir_node],
        added=[node.ir_node for node in region.added if node.ir_node],
        changed=collect_node_pairs(rewired + [mismatch.user for mismatch in folded]),
        details=list(_describe_details(region, dropped, gained)),
    )


def _drop_outside_node(nodes: Sequence[DiffNode]) -> Sequence[DiffNode]:
    """Drop a single node that lies outside the module of the weights, such as the residual add before a norm."""
    home = find_common_module([node for node in nodes if node.has_weights])
    inside = [node for node in nodes if is_inside(node.module, home)]
    return inside if len(inside) == len(nodes) - 1 else nodes


def _choose_module(*sides: Sequence[DiffNode]) -> str:
    """Return the common module of the first side that records any."""
    return next((find_common_module(side) for side in sides if any(node.module for node in side)), "")


def _format_headline(region: ChangedRegion) -> str:
    removed, added = _list_titles(region.removed), _list_titles(region.added)
    if removed == added:
        # Only a domain or an overload tells these apart.
        removed, added = ([node.op for node in side] for side in (region.removed, region.added))
    if not added:
        return f"{_summarize_titles(removed)} removed"
    if not removed:
        return f"{_summarize_titles(added)} added"
    before = format_tally(removed) if len(removed) <= 3 else format_count(len(removed), "node")
    return f"{before} -> {_summarize_titles(added)}"


def _list_titles(nodes: Sequence[DiffNode]) -> list[str]:
    """List the nodes' titles by depth. A function stands for its whole body."""
    functions = [node for node in nodes if node.kind == "function"]
    operators = [node for node in nodes if node.ir_node]
    return [node.title for node in sorted(functions or operators or nodes, key=lambda v: (v.depth, v.op))]


def _summarize_titles(titles: Sequence[str]) -> str:
    if len(titles) <= 3:
        return format_tally(titles)
    kinds = list(dict.fromkeys(titles))
    distinctive = sorted(kinds, key=lambda title: title in _GENERIC_OPS)[:3]
    return f"{format_count(len(titles), 'node')} ({', '.join(distinctive)}{', ...' if len(kinds) > 3 else ''})"


def _describe_details(
    region: ChangedRegion, dropped: Sequence[ConstantOperand], gained: Sequence[ConstantOperand]
) -> Iterator[str]:
    for verb, side in (("removed", region.removed), ("added", region.added)):
        if side:
            yield f"{verb}: {format_tally(_list_titles(side))}"
    if len(dropped) == len(gained) == 1 and (delta := measure_delta(dropped[0].tensor, gained[0].tensor)):
        yield f"{dropped[0].value.name}: {describe_weight_change(dropped[0].tensor, gained[0].tensor)} ({delta})"
    elif dropped or gained:
        before, after = (format_tally([type_of(constant.tensor) for constant in side]) for side in (dropped, gained))
        yield f"weights: {before or 'none'} -> {after or 'none'}"


def _find_replaced_weights(
    region: ChangedRegion, folded: Sequence[OperandMismatch]
) -> tuple[list[ConstantOperand], list[ConstantOperand]]:
    """Find the weights that only the old side has, and those that only the new side has."""
    old = _collect_weights(region.removed, [mismatch.old for mismatch in folded])
    new = _collect_weights(region.added, [mismatch.new for mismatch in folded])
    return [old[key] for key in old if key not in new], [new[key] for key in new if key not in old]


def _collect_weights(
    side: Sequence[DiffNode], exits: Sequence[NodeOutput | ConstantOperand | None]
) -> dict[int, ConstantOperand]:
    operands = (*(constant for node in side for constant in node.constants.values()), *exits)
    return {
        constant.content: constant
        for constant in operands
        if isinstance(constant, ConstantOperand) and constant.is_weight
    }


def _find_region_inputs(side: Sequence[DiffNode]) -> set[NodeOutput]:
    """Find the values that the nodes read from outside their region."""
    inside = set(side)
    return {source for node in side for source in node.sources.values() if source.node not in inside}


def _map_to_other_side(source: NodeOutput) -> NodeOutput | None:
    return NodeOutput(source.node.counterpart, source.output) if source.node.counterpart else None


def _has_other_inputs(region: ChangedRegion) -> bool:
    """Tell whether the replacement dropped one tensor of the unchanged graph and reads another instead."""
    before, after = (
        {source for source in _find_region_inputs(side) if source.node.counterpart and not source.node.is_shape_op}
        for side in (region.removed, region.added)
    )
    carried = set(map(_map_to_other_side, after))
    return bool(before - carried and carried - before)


def _find_rewired_users(region: ChangedRegion) -> list[DiffNode]:
    """Find the users that read neither the region's replacement, nor one of its inputs, nor an equal value."""
    inputs = _find_region_inputs(region.removed) | _find_region_inputs(region.added)
    # Next to another rewrite, the region's inputs have no counterparts to check against.
    is_uncertain = any(source.node.is_unmatched and not source.node.is_shape_op for source in inputs)
    return [mismatch.user for mismatch in region.exits if not _is_explained_by_rewrite(mismatch, inputs, is_uncertain)]


def _is_explained_by_rewrite(mismatch: OperandMismatch, inputs: set[NodeOutput], is_uncertain: bool) -> bool:
    if mismatch.old is None or mismatch.new is None:
        return False
    if isinstance(mismatch.old, ConstantOperand) or isinstance(mismatch.new, ConstantOperand):
        return True
    if len(mismatch.unmatched_ends) == 2:
        return True
    unmatched, kept = (mismatch.old, mismatch.new) if mismatch.old.node.is_unmatched else (mismatch.new, mismatch.old)
    mapped = _map_to_other_side(kept)
    return mapped is not None and (
        is_uncertain or mapped in inputs or mapped.node.value_hash == unmatched.node.value_hash
    )


def _find_folded_exits(region: ChangedRegion) -> list[OperandMismatch]:
    """Find where a user reads this region on one side, and on the other a constant from outside the region."""
    contents = {constant.content for node in region.removed + region.added for constant in node.constants.values()}
    ends = ((mismatch, end) for mismatch in region.exits for end in (mismatch.old, mismatch.new))
    return [mismatch for mismatch, end in ends if isinstance(end, ConstantOperand) and end.content not in contents]
