"""Draw a small static SVG of a view, for places where Netron cannot run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from nbtools.graph.view.scene import Box, Scene

MAX_BOXES = 24
# In pixels: the size of a box, the spacing of the grid, and the borders.
_WIDTH, _HEIGHT = 124, 20
_COLUMN, _ROW = 134, 34
_MARGIN, _HEADING = 12, 24
_MAX_COLUMNS = 3
_MAX_TITLE = 18

# A sign and an outline for each mark, so that colour is not the only cue.
_MARK_STYLES = {
    "removed": ("\N{MINUS SIGN} ", 'fill="#fde3e1" stroke="#b3261e" stroke-width="1.5" stroke-dasharray="5 3"'),
    "added": ("+ ", 'fill="#dcf3e3" stroke="#1a7f37" stroke-width="2.5"'),
    "changed": ("~ ", 'fill="#fdf0d0" stroke="#9a6700" stroke-width="2" stroke-dasharray="2 2"'),
    None: ("", 'fill="#f1f1f1" stroke="#999"'),
}

Rows = list[list[Box]]


def sketch(panes: Sequence[tuple[str, Scene | None]]) -> str:
    """Draw labelled scenes side by side. The SVG has its own background, since the page's theme is unknown."""
    groups = []
    left, height = _MARGIN, 0
    for label, scene in panes:
        rows = _lay_out_rows(_select_boxes(scene)) if scene else []
        width = _COLUMN * max([2, *map(len, rows)])
        drawing = "".join([_draw_text(_format_caption(label, scene), width / 2, 16), *_draw_rows(rows, width)])
        groups.append(f'<g transform="translate({left})">{drawing}</g>')
        left += width + _MARGIN
        height = max(height, _HEADING + _ROW * len(rows) + _MARGIN // 2)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="{height}" font-family="sans-serif" '
        f'font-size="11" text-anchor="middle"><rect width="100%" height="100%" rx="4" fill="#fff"/>'
        f"{''.join(groups)}</svg>"
    )


def _format_caption(label: str, scene: Scene | None) -> str:
    if scene is None:
        return f"{label}: no such graph"
    cut = f"{MAX_BOXES} of {len(scene.boxes)} boxes" if len(scene.boxes) > MAX_BOXES else ""
    return ": ".join(filter(None, [label, cut]))


def _find_edges(boxes: Sequence[Box]) -> list[tuple[Box, Box]]:
    producers = {value: box for box in boxes for value in box.outputs}
    return list(dict.fromkeys((producers[value], box) for box in boxes for value in box.inputs if value in producers))


def _select_boxes(scene: Scene) -> list[Box]:
    """Keep at most `MAX_BOXES` boxes, those nearest to the scene's focus."""
    if len(scene.boxes) <= MAX_BOXES:
        return scene.boxes
    neighbours = defaultdict(list)
    for one, other in _find_edges(scene.boxes):
        neighbours[one].append(other)
        neighbours[other].append(one)
    found = scene.focus or scene.boxes[:1]
    for box in found:  # A breadth-first search: the list grows while it is iterated.
        found += [other for other in dict.fromkeys(neighbours[box]) if other not in found]
    kept = list(dict.fromkeys([*found, *scene.boxes]))[:MAX_BOXES]
    return [box for box in scene.boxes if box in kept]


def _lay_out_rows(boxes: Sequence[Box]) -> Rows:
    """Place boxes from the bottom up, each in the first row that has space and is above all its consumers."""
    edges = _find_edges(boxes)
    rows: Rows = []
    level: dict[Box, int] = {}
    for box in reversed(boxes):
        row = max(
            (level[consumer] + 1 for producer, consumer in edges if producer is box and consumer in level), default=0
        )
        while row < len(rows) and len(rows[row]) == _MAX_COLUMNS:
            row += 1
        if row == len(rows):
            rows.append([])
        rows[row].insert(0, box)
        level[box] = row
    return rows[::-1]


def _draw_rows(rows: Rows, width: int) -> Iterator[str]:
    tops = {
        box: (width / 2 + (column - (len(row) - 1) / 2) * _COLUMN, _HEADING + level * _ROW)
        for level, row in enumerate(rows)
        for column, box in enumerate(row)
    }
    for producer, consumer in _find_edges(list(tops)):
        (x1, y1), (x2, y2) = tops[producer], tops[consumer]
        # An edge that skips rows bows out, or the boxes between would hide it.
        bow = _WIDTH * 1.2 if y2 - y1 > _ROW and x1 == x2 else 0
        path = f"M{x1} {y1 + _HEIGHT}Q{(x1 + x2) / 2 + bow} {(y1 + _HEIGHT + y2) / 2} {x2} {y2}"
        yield f'<path d="{path}" fill="none" stroke="#888"/>'
    for box, (x, y) in tops.items():
        sign, style = _MARK_STYLES[box.mark]
        title = box.title if len(box.title) <= _MAX_TITLE else box.title[: _MAX_TITLE - 1] + "…"
        yield f'<rect x="{x - _WIDTH / 2}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="4" {style}/>'
        yield _draw_text(sign + title, x, y + 14)


def _draw_text(text: str, x: float, y: float) -> str:
    printable = "".join(filter(str.isprintable, text))  # XML has no way to write control characters.
    return f'<text x="{x}" y="{y}" fill="#222">{escape(printable)}</text>'
