"""Regions of removed and added vertices as changes: "8 nodes -> FastGelu"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbtools.base.wording import format_count
from nbtools.graph.diff import phrases
from nbtools.graph.diff.amounts import measure
from nbtools.graph.diff.outline import Outline
from nbtools.graph.diff.regions import Mismatch, Region, rewrites
from nbtools.graph.diff.story import Change
from nbtools.graph.diff.vertex import Constant, Source, Vertex
from nbtools.graph.provenance import is_inside
from nbtools.graph.weights import type_of

# Operators that say little about what a region does.
_GLUE = frozenset({"Add", "Cast", "Concat", "Identity", "Mul", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})


def replacements(old: Outline, new: Outline) -> Iterator[tuple[int, Change]]:
    """Each change with its depth."""
    for region in rewrites(old, new):
        yield _depth(region), _change(region)


def _depth(region: Region) -> int:
    """Always in the old graph, where an added region has only its users to go by."""
    if region.removed:
        return region.removed[0].depth
    return region.exits[0].user.depth if region.exits else region.added[0].depth


def _change(region: Region) -> Change:
    vertices = region.removed + region.added
    rewired, folded = _rewired_users(region), _constant_exits(region)
    dropped, gained = _traded_weights(region, folded)
    remarks = (
        "with other weights" if dropped and gained and region.added else "",
        "with other inputs" if _reads_something_else(region) else "",
        "folded into a constant" if folded and not region.added else "",
        f"{', '.join(dict.fromkeys(user.title for user in rewired))} rewired" if rewired else "",
    )
    users = [found.user for found in region.exits]
    return Change(
        "plumbing" if all(vertex.is_plumbing for vertex in vertices) else "rewrite",
        ", ".join(filter(None, (_headline(region), *remarks))),
        module=_module(_core(region.removed), region.added, users),
        scope=phrases.scope_holding(vertices),
        removed=[vertex.node for vertex in region.removed if vertex.node],
        added=[vertex.node for vertex in region.added if vertex.node],
        changed=phrases.node_pairs(rewired + [found.user for found in folded]),
        details=list(_details(region, dropped, gained)),
    )


def _core(vertices: Sequence[Vertex]) -> Sequence[Vertex]:
    """Without the one node that lies outside the module of the weights, such as the residual add before a norm."""
    home = phrases.module_holding([vertex for vertex in vertices if vertex.has_weights])
    inside = [vertex for vertex in vertices if is_inside(vertex.module, home)]
    return inside if len(inside) == len(vertices) - 1 else vertices


def _module(*sides: Sequence[Vertex]) -> str:
    """That of the first side that has any."""
    return next((phrases.module_holding(side) for side in sides if any(vertex.module for vertex in side)), "")


def _headline(region: Region) -> str:
    removed, added = _titles(region.removed), _titles(region.added)
    if removed == added:
        # Only a domain or an overload tells these apart.
        removed, added = ([vertex.op for vertex in side] for side in (region.removed, region.added))
    if not added:
        return f"{_named(removed)} removed"
    if not removed:
        return f"{_named(added)} added"
    return f"{phrases.tally(removed) if len(removed) <= 3 else format_count(len(removed), 'node')} -> {_named(added)}"


def _titles(vertices: Sequence[Vertex]) -> list[str]:
    """A function stands for its whole body."""
    functions = [vertex for vertex in vertices if vertex.kind == "function"]
    nodes = [vertex for vertex in vertices if vertex.node]
    return [vertex.title for vertex in sorted(functions or nodes or vertices, key=lambda v: (v.depth, v.op))]


def _named(titles: Sequence[str]) -> str:
    if len(titles) <= 3:
        return phrases.tally(titles)
    kinds = list(dict.fromkeys(titles))
    telling = sorted(kinds, key=lambda title: title in _GLUE)[:3]
    return f"{format_count(len(titles), 'node')} ({', '.join(telling)}{', ...' if len(kinds) > 3 else ''})"


def _details(region: Region, dropped: Sequence[Constant], gained: Sequence[Constant]) -> Iterator[str]:
    for verb, side in (("removed", region.removed), ("added", region.added)):
        if side:
            yield f"{verb}: {phrases.tally(_titles(side))}"
    if len(dropped) == len(gained) == 1 and (amount := measure(dropped[0].tensor, gained[0].tensor)):
        yield f"{dropped[0].value.name}: {phrases.weight_change(dropped[0].tensor, gained[0].tensor)} ({amount})"
    elif dropped or gained:
        before, after = (phrases.tally([type_of(held.tensor) for held in side]) for side in (dropped, gained))
        yield f"weights: {before or 'none'} -> {after or 'none'}"


def _traded_weights(region: Region, folded: Sequence[Mismatch]) -> tuple[list[Constant], list[Constant]]:
    """The weights that only the old side has, and those that only the new side has."""
    old = _weights(region.removed, [found.old for found in folded])
    new = _weights(region.added, [found.new for found in folded])
    return [old[key] for key in old if key not in new], [new[key] for key in new if key not in old]


def _weights(side: Sequence[Vertex], exits: Sequence[Source | Constant | None]) -> dict[int, Constant]:
    operands = (*(held for vertex in side for held in vertex.constants.values()), *exits)
    return {held.content: held for held in operands if isinstance(held, Constant) and held.is_weight}


def _entries(side: Sequence[Vertex]) -> set[Source]:
    """What the vertices read from outside themselves."""
    inside = set(side)
    return {source for vertex in side for source in vertex.sources.values() if source.vertex not in inside}


def _across(source: Source) -> Source | None:
    return Source(source.vertex.partner, source.output) if source.vertex.partner else None


def _reads_something_else(region: Region) -> bool:
    """Whether the replacement dropped one tensor of the unchanged graph and took another."""
    before, after = (
        {source for source in _entries(side) if source.vertex.partner and not source.vertex.is_plumbing}
        for side in (region.removed, region.added)
    )
    carried = set(map(_across, after))
    return bool(before - carried and carried - before)


def _rewired_users(region: Region) -> list[Vertex]:
    """The users that read neither the region's replacement, nor what it read, nor an equal value."""
    entries = _entries(region.removed) | _entries(region.added)
    # Next to another rewrite, what the region read has no partner to check against.
    is_uncertain = any(source.vertex.is_loose and not source.vertex.is_plumbing for source in entries)
    return [found.user for found in region.exits if not _is_accounted_for(found, entries, is_uncertain)]


def _is_accounted_for(found: Mismatch, entries: set[Source], is_uncertain: bool) -> bool:
    if found.old is None or found.new is None:
        return False
    if isinstance(found.old, Constant) or isinstance(found.new, Constant) or len(found.loose_ends) == 2:
        return True
    loose, kept = (found.old, found.new) if found.old.vertex.is_loose else (found.new, found.old)
    twin = _across(kept)
    return twin is not None and (is_uncertain or twin in entries or twin.vertex.meaning == loose.vertex.meaning)


def _constant_exits(region: Region) -> list[Mismatch]:
    """Where a user reads this region on one side, and on the other a constant that the region does not hold."""
    held = {constant.content for vertex in region.removed + region.added for constant in vertex.constants.values()}
    ends = ((found, end) for found in region.exits for end in (found.old, found.new))
    return [found for found, end in ends if isinstance(end, Constant) and end.content not in held]
