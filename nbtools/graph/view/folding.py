"""Choose which nodes are drawn as one box: repeated blocks always, and other modules once there are too many boxes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import onnx_ir as ir

from nbtools.graph.provenance import PURPOSE
from nbtools.graph.view.index import GraphIndex, GraphRegion, format_span

MAX_BOXES = 300  # Netron lays out this many in a few seconds. Constants are rows in boxes, and do not count.
MAX_SECTIONS = 24
SECTION_SIZE = 150
MIN_FOLDED_NODES = 3
MIN_PREPARATION_NODES = 10


@dataclass(frozen=True, eq=False)
class FoldedModule:
    """Nodes that are drawn as one box."""

    title: str
    name: str
    nodes: Sequence[ir.Node]
    inside: GraphRegion  # What opening the box shows.
    blocks: Sequence[tuple[str, GraphRegion]] = ()  # For repeated blocks, the number and region of each.


def choose_folds(index: GraphIndex, region: GraphRegion, nodes: Sequence[ir.Node]) -> list[FoldedModule]:
    """Choose folds that leave at most `MAX_BOXES` boxes of `nodes`."""
    folds: list[FoldedModule] = []
    if not region.around and region.span is None:
        children = _group_by_child_module(index, region.module, nodes)
        folds = _fold_repeats(index, region, children)
        folds += _fold_search_stages(region, nodes)
        if any(fold.blocks for fold in folds):
            folds += _fold_input_preparation(region, nodes, folds)
        if _count_boxes(nodes, folds) > MAX_BOXES:
            folds = _fold_child_modules(index, region, nodes)
    return folds if _count_boxes(nodes, folds) <= MAX_BOXES else _fold_sections(region, nodes)


def _count_boxes(nodes: Sequence[ir.Node], folds: Sequence[FoldedModule]) -> int:
    folded = {node for fold in folds for node in fold.nodes}
    rows = {node for node in nodes if node.op_type == "Constant" and node.successors()}
    return len(folds) + len(set(nodes) - folded - rows)


def _group_by_child_module(index: GraphIndex, module: str, nodes: Sequence[ir.Node]) -> dict[str, list[ir.Node]]:
    """Group the nodes by the module directly below `module` that holds them."""
    depth = module.count(".") + 2 if module else 1
    children = defaultdict(list)
    for node in nodes:
        if (path := index.modules[node]) != module:
            children[".".join(path.split(".")[:depth])].append(node)
    return children


def _fold_repeats(index: GraphIndex, region: GraphRegion, children: dict[str, list[ir.Node]]) -> list[FoldedModule]:
    """Fold each list of repeated blocks into one box. Within such a list, fold each block into one."""
    if blocks := _find_repeated_blocks(children):
        return [_fold_module(region, path, nodes) for path, nodes in blocks.items()]
    return _fold_block_lists(index, region, children)


def _fold_block_lists(index: GraphIndex, region: GraphRegion, modules: dict[str, list[ir.Node]]) -> list[FoldedModule]:
    folds, waiting = [], list(reversed(modules.items()))
    while waiting:
        path, nodes = waiting.pop()
        children = _group_by_child_module(index, path, nodes)
        if blocks := _find_repeated_blocks(children):
            folds.append(_fold_block_list(region, path, blocks))
        else:
            waiting += reversed(children.items())
    return folds


def _find_repeated_blocks(children: dict[str, list[ir.Node]]) -> dict[str, list[ir.Node]]:
    """Return the numbered `children` in order if their operators are alike, unlike the steps of a `Sequential`."""
    numbered = sorted(
        (path for path in children if _parse_block_number(path) is not None),
        key=lambda path: _parse_block_number(path) or 0,
    )
    blocks = {path: children[path] for path in numbered}
    operators = [{node.op_type for node in nodes} for nodes in blocks.values()]
    alike = sum(len(one & other) >= 0.6 * len(one | other) for one, other in pairwise(operators))
    large = sum(map(len, blocks.values())) >= MIN_FOLDED_NODES * len(blocks)
    return blocks if large and alike and 3 * alike >= len(blocks) - 1 else {}


def _parse_block_number(path: str) -> int | None:
    number = re.search(r"(?:^|\.)([0-9]+)$", path)
    return int(number[1]) if number else None


def _fold_block_list(region: GraphRegion, path: str, blocks: dict[str, list[ir.Node]]) -> FoldedModule:
    regions = [(str(_parse_block_number(block)), replace(region, module=block)) for block in blocks]
    nodes = [node for block in blocks.values() for node in block]
    return FoldedModule(f"{len(blocks)} blocks", f"{path}.*", nodes, regions[0][1], regions)


def _fold_module(region: GraphRegion, path: str, nodes: list[ir.Node]) -> FoldedModule:
    number = _parse_block_number(path)
    title = path.rpartition(".")[2] if number is None else f"Block {number}"
    return FoldedModule(title, path, nodes, replace(region, module=path))


def _fold_search_stages(region: GraphRegion, nodes: Sequence[ir.Node]) -> list[FoldedModule]:
    """Fold each stage of a search that a surgery built. A graph that is all one stage stays open."""
    stages = defaultdict(list)
    for node in nodes:
        stages[node.metadata_props.get(PURPOSE, "")].append(node)
    return [
        FoldedModule(name.replace("_", " ").capitalize(), name, members, replace(region, around=tuple(members)))
        for name, members in stages.items()
        if name and MIN_FOLDED_NODES <= len(members) < len(nodes) - 1
    ]


def _fold_input_preparation(
    region: GraphRegion, nodes: Sequence[ir.Node], folds: Sequence[FoldedModule]
) -> list[FoldedModule]:
    """Fold the masks, positions and shapes that come before any weight matrix, and would crowd out the model."""
    folded = {node for fold in folds for node in fold.nodes}
    unfolded = [node for node in nodes if node not in folded and node.op_type != "Constant"]
    later = folded | set(unfolded)
    for node in unfolded:
        if later.isdisjoint(node.predecessors()) and not any(map(_is_matrix, node.inputs)):
            later.remove(node)
    early = tuple(node for node in unfolded if node not in later)
    fold = FoldedModule("Input preparation", "from the inputs alone", early, replace(region, module="", around=early))
    return [fold] if len(early) >= MIN_PREPARATION_NODES else []


def _is_matrix(value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    return tensor is not None and sum(size > 1 for size in tensor.shape.numpy()) > 1


def _fold_child_modules(index: GraphIndex, region: GraphRegion, nodes: Sequence[ir.Node]) -> list[FoldedModule]:
    """Fold the modules below `region`, looking through a wrapper that holds nearly everything."""
    children = _group_by_child_module(index, region.module, nodes)
    while wrapper := next((path for path, members in children.items() if len(members) > 0.9 * len(nodes)), None):
        children |= _group_by_child_module(index, wrapper, children.pop(wrapper))
    return [
        _fold_module(region, path, members) for path, members in children.items() if len(members) >= MIN_FOLDED_NODES
    ]


def _fold_sections(region: GraphRegion, nodes: Sequence[ir.Node]) -> list[FoldedModule]:
    """Cut nodes that no module divides into sections, in the graph's own order."""
    size = max(SECTION_SIZE, -(-len(nodes) // MAX_SECTIONS))
    offset = region.span.start if region.span else 0
    folds = []
    for number, start in enumerate(range(0, len(nodes), size), 1):
        members = nodes[start : start + size]
        span = range(offset + start, offset + start + len(members))
        folds.append(FoldedModule(f"Section {number}", format_span(span), members, replace(region, span=span)))
    return folds
