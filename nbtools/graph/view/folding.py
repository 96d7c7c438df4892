"""Which nodes of a place are drawn as one box: repeated blocks always, and anything else once there is too much."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import onnx_ir as ir

from nbtools.graph.provenance import PURPOSE
from nbtools.graph.view.index import GraphIndex, Place, span_label

MAX_BOXES = 300  # Netron lays out this many in a few seconds. Constants are rows in boxes, and do not count.
MAX_SECTIONS = 24
SECTION = 150
SMALLEST_FOLD = 3
SMALLEST_PREPARATION = 10


@dataclass(frozen=True, eq=False)
class Fold:
    """Nodes that are drawn as one box."""

    title: str
    name: str
    nodes: Sequence[ir.Node]
    inside: Place  # where opening it leads
    blocks: Sequence[tuple[str, Place]] = ()  # for repeated blocks, each of them


def folds_of(atlas: GraphIndex, place: Place, nodes: Sequence[ir.Node]) -> list[Fold]:
    """The folds that leave at most `MAX_BOXES` boxes of `nodes`."""
    folds: list[Fold] = []
    if not place.around and place.span is None:
        children = _children(atlas, place.module, nodes)
        folds = _repeats(atlas, place, children)
        folds += _purposes(place, nodes)
        if any(fold.blocks for fold in folds):
            folds += _preparation(place, nodes, folds)
        if _boxes(nodes, folds) > MAX_BOXES:
            folds = _largest_modules(atlas, place, nodes)
    return folds if _boxes(nodes, folds) <= MAX_BOXES else _sections(place, nodes)


def _boxes(nodes: Sequence[ir.Node], folds: Sequence[Fold]) -> int:
    folded = {node for fold in folds for node in fold.nodes}
    rows = {node for node in nodes if node.op_type == "Constant" and node.successors()}
    return len(folds) + len(set(nodes) - folded - rows)


def _children(atlas: GraphIndex, module: str, nodes: Sequence[ir.Node]) -> dict[str, list[ir.Node]]:
    """The nodes of each module directly below `module`."""
    depth = module.count(".") + 2 if module else 1
    children = defaultdict(list)
    for node in nodes:
        if (path := atlas.modules[node]) != module:
            children[".".join(path.split(".")[:depth])].append(node)
    return children


def _repeats(atlas: GraphIndex, place: Place, children: dict[str, list[ir.Node]]) -> list[Fold]:
    """One box for each list of blocks. In the list's own place, one box for each block."""
    if blocks := _blocks(children):
        return [_module_fold(place, path, nodes) for path, nodes in blocks.items()]
    return _stacks(atlas, place, children)


def _stacks(atlas: GraphIndex, place: Place, modules: dict[str, list[ir.Node]]) -> list[Fold]:
    folds, waiting = [], list(reversed(modules.items()))
    while waiting:
        path, nodes = waiting.pop()
        children = _children(atlas, path, nodes)
        if blocks := _blocks(children):
            folds.append(_stack_fold(place, path, blocks))
        else:
            waiting += reversed(children.items())
    return folds


def _blocks(children: dict[str, list[ir.Node]]) -> dict[str, list[ir.Node]]:
    """The numbered ones of `children`, in order, if they repeat. The unlike steps of a `Sequential` do not."""
    numbered = sorted((path for path in children if _index(path) is not None), key=lambda path: _index(path) or 0)
    blocks = {path: children[path] for path in numbered}
    operators = [{node.op_type for node in nodes} for nodes in blocks.values()]
    alike = sum(len(one & other) >= 0.6 * len(one | other) for one, other in pairwise(operators))
    large = sum(map(len, blocks.values())) >= SMALLEST_FOLD * len(blocks)
    return blocks if large and alike and 3 * alike >= len(blocks) - 1 else {}


def _index(path: str) -> int | None:
    number = re.search(r"(?:^|\.)([0-9]+)$", path)
    return int(number[1]) if number else None


def _stack_fold(place: Place, path: str, blocks: dict[str, list[ir.Node]]) -> Fold:
    places = [(str(_index(block)), replace(place, module=block)) for block in blocks]
    nodes = [node for block in blocks.values() for node in block]
    return Fold(f"{len(blocks)} blocks", f"{path}.*", nodes, places[0][1], places)


def _module_fold(place: Place, path: str, nodes: list[ir.Node]) -> Fold:
    index = _index(path)
    title = path.rpartition(".")[2] if index is None else f"Block {index}"
    return Fold(title, path, nodes, replace(place, module=path))


def _purposes(place: Place, nodes: Sequence[ir.Node]) -> list[Fold]:
    """One box for each stage of a search that a surgery built. A graph that is all one stage stays open."""
    stages = defaultdict(list)
    for node in nodes:
        stages[node.metadata_props.get(PURPOSE, "")].append(node)
    return [
        Fold(name.replace("_", " ").capitalize(), name, held, replace(place, around=tuple(held)))
        for name, held in stages.items()
        if name and SMALLEST_FOLD <= len(held) < len(nodes) - 1
    ]


def _preparation(place: Place, nodes: Sequence[ir.Node], folds: Sequence[Fold]) -> list[Fold]:
    """The masks, positions and sizes that come before any weight matrix, and would crowd out the model itself."""
    folded = {node for fold in folds for node in fold.nodes}
    loose = [node for node in nodes if node not in folded and node.op_type != "Constant"]
    later = folded | set(loose)
    for node in loose:
        if later.isdisjoint(node.predecessors()) and not any(map(_is_matrix, node.inputs)):
            later.remove(node)
    early = tuple(node for node in loose if node not in later)
    fold = Fold("Input preparation", "from the inputs alone", early, replace(place, module="", around=early))
    return [fold] if len(early) >= SMALLEST_PREPARATION else []


def _is_matrix(value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    return tensor is not None and sum(size > 1 for size in tensor.shape.numpy()) > 1


def _largest_modules(atlas: GraphIndex, place: Place, nodes: Sequence[ir.Node]) -> list[Fold]:
    """Fold the modules below `place`, looking through a wrapper that holds nearly everything."""
    children = _children(atlas, place.module, nodes)
    while wrapper := next((path for path, held in children.items() if len(held) > 0.9 * len(nodes)), None):
        children |= _children(atlas, wrapper, children.pop(wrapper))
    return [_module_fold(place, path, held) for path, held in children.items() if len(held) >= SMALLEST_FOLD]


def _sections(place: Place, nodes: Sequence[ir.Node]) -> list[Fold]:
    """Stretches in the graph's own order, for nodes that no module divides."""
    size = max(SECTION, -(-len(nodes) // MAX_SECTIONS))
    offset = place.span.start if place.span else 0
    folds = []
    for number, start in enumerate(range(0, len(nodes), size), 1):
        held = nodes[start : start + size]
        span = range(offset + start, offset + start + len(held))
        folds.append(Fold(f"Section {number}", span_label(span), held, replace(place, span=span)))
    return folds
