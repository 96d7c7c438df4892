"""Views, comparisons and a clicked node, for a terminal and for a saved notebook with no kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.view import Comparison, NodeDetails, View, Viewer
from nbtools.graph.view.details import Port, Weight
from nbtools.graph.view.folding import Fold
from nbtools.graph.view.scene import Scene
from nbtools.render.page import Block, Page, Picture, Table, Text, describe, describes
from nbtools.render.sketch import sketch

_COMMONEST = 8


@describes("View")
def _view(view: View) -> Page:
    scene = view.scene(view.spot, 0)
    assert scene is not None
    title = " / ".join(link.label for link in view.trail(view.spot, 0))
    return Page(f"{title}: {format_count(len(scene.nodes), 'node')}", [*_contents(scene), _picture(view)])


@describes("Comparison")
def _comparison(comparison: Comparison) -> Page:
    story = describe(comparison.diff)
    return Page(story.title, [*story.blocks, _picture(comparison)])


def _contents(scene: Scene) -> Iterator[Block]:
    operators = Counter(node.op_type for node in scene.nodes)
    listed = [f"{count:,} {operator}" for operator, count in operators.most_common(_COMMONEST)]
    if len(operators) > _COMMONEST:
        listed.append(format_count(len(operators) - _COMMONEST, "other operator"))
    yield Text(", ".join(listed))
    if folds := [box.content.name for box in scene.boxes if isinstance(box.content, Fold)]:
        yield Text(f"Folded: {', '.join(folds[:3])}{f' and {len(folds) - 3} more' if folds[3:] else ''}", "quiet")


def _picture(viewer: Viewer) -> Picture:
    panes = [(side.label, viewer.scene(viewer.spot, pane)) for pane, side in enumerate(viewer.sides)]
    description = "The graph before and after the change" if len(panes) > 1 else "The graph"
    return Picture(sketch(panes).encode(), "image/svg+xml", description)


@describes("NodeDetails")
def _details(details: NodeDetails) -> Page:
    is_fold = details.node is None
    spec = {
        "Name": details.name,
        "Module": details.module + (f" ({details.module_class})" if details.module_class else ""),
        "Source": details.source,
        "Made by": details.step,
        "Holds": f"{format_count(len(details.nodes), 'node')}, {format_bytes(details.weight_bytes)} of weights"
        * is_fold,
        "Inputs": "\n".join(map(_port, details.inputs)),
        "Outputs": "\n".join(map(_port, details.outputs)),
        "Weights": "\n".join(map(_weight, details.weights)),
        "Attributes": "\n".join(f"{name} = {value}" for name, value in details.attributes.items()),
    }
    title = f"{details.op_type} ({details.mark})" if details.mark else details.op_type
    rows = [
        ("" if index else label, line) for label, text in spec.items() for index, line in enumerate(text.splitlines())
    ]
    return Page(title, [Table(("", ""), rows)])


def _port(port: Port) -> str:
    shape = "" if port.shape is None else f"[{', '.join(map(str, port.shape))}]"
    return f"{port.name}: {port.dtype}{shape}" if port.dtype or shape else port.name


def _weight(weight: Weight) -> str:
    if weight.values is not None:
        return f"{_port(weight)} = {weight.values if weight.size > 1 or weight.shape else f'{weight.values:.7g}'}"
    lines = [f"{_port(weight)}, {format_bytes(weight.nbytes)}", weight.problem]
    if stats := weight.statistics:
        lines.append(f"min {stats.min:.4g}, max {stats.max:.4g}")
        lines.append(f"mean {stats.mean:.4g}, std {stats.std:.4g}")
        lines.append(f"{stats.zeros / weight.size:.1%} zeros" if stats.zeros else "")
        lines.append(f"{stats.not_finite:,} NaN or infinite" if stats.not_finite else "")
    return "\n  ".join(filter(None, lines))
