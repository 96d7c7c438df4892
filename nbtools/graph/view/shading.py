"""Turn an overlay into a shade for each box, a legend, and a table by module."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from nbtools.graph.numbers.results import Overlay
from nbtools.graph.view.index import list_module_ancestors
from nbtools.graph.view.scene import Scene
from nbtools.graph.view.viewer import Side
from nbtools.graph.weights import bodies_of

NOT_FINITE = 5  # The level after the five of the scale.

# These have a fixed scale, so that rounding errors never look alarming and one mask cannot flatten all other ranges.
# 65,504 is the largest float16.
_FIXED_BOUNDS = {"error": (1e-4, 1e-3, 1e-2, 1e-1), "range": (10.0, 100.0, 1000.0, 65504.0)}
# The others are costs, which are shaded relative to the costliest box on screen.
_RELATIVE_BOUNDS = (0.01, 0.05, 0.2, 0.5)


@dataclass(frozen=True)
class Shade:
    """How one box is coloured, and the number that is printed on it."""

    box: str
    level: int
    text: str


@dataclass(frozen=True)
class Shading:
    """The shades of a scene's boxes, and for each level of the legend its label."""

    shades: Sequence[Shade]
    legend: Sequence[tuple[int, str]]


@dataclass(frozen=True)
class TableRow:
    """A module with all that is inside it, or a node that is in no module. `share` is of the total, for a sum."""

    name: str
    kind: str
    nodes: int
    number: float
    share: float | None


def shade_scene(scene: Scene, overlay: Overlay) -> Shading:
    """Shade each box by its nodes' sum or worst, with those of their subgraphs. A box with no number is left out."""
    folded = {box.name: overlay.fold_nodes(_walk_nodes(box.nodes)) for box in scene.boxes}
    numbers = {name: number for name, number in folded.items() if number is not None}
    largest = max(filter(math.isfinite, numbers.values()), default=0.0)
    bounds = _FIXED_BOUNDS.get(overlay.name) or tuple(largest * fraction for fraction in _RELATIVE_BOUNDS)
    shades = [
        Shade(name, bisect_left(bounds, number) if math.isfinite(number) else NOT_FINITE, overlay.format_number(number))
        for name, number in numbers.items()
    ]
    labels = [*(f"≤ {overlay.format_number(bound)}" for bound in bounds), "more"] if bounds[0] else ["0"]
    legend = list(enumerate(labels))
    if any(shade.level == NOT_FINITE for shade in shades):
        legend.append((NOT_FINITE, "NaN or infinite"))
    return Shading(shades, legend if shades else [])


def _walk_nodes(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from body.all_nodes()


def tabulate_overlay(side: Side, overlay: Overlay) -> list[TableRow]:
    """List each module, and each node that is in none, with the largest number first."""
    by_module = overlay.by_module
    total = by_module.pop("", 0.0) if overlay.fold == "sum" else 0.0
    counts: Counter[str] = Counter()
    loose = []
    for index in map(side.get_index, side.parts):
        for module, count in Counter(index.modules.values()).items():
            counts.update(dict.fromkeys(list_module_ancestors(module), count))
        loose += [(name, node) for node, name in index.names.items() if not index.modules[node]]
    entries = [(module, "module", counts[module], number) for module, number in by_module.items() if module]
    entries += [(name, "node", 1, overlay.by_node[node]) for name, node in loose if node in overlay.by_node]
    rows = [TableRow(*entry, entry[3] / total if total else None) for entry in entries]
    return sorted(rows, key=lambda row: -row.number)
