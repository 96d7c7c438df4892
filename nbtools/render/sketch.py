"""A small SVG of what the panes show, for where Netron cannot run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from nbtools.graph.view.scene import Box, Scene

MAX_BOXES = 24
_WIDTH, _HEIGHT, _COLUMN, _ROW, _MARGIN, _HEADING = 124, 20, 134, 34, 12, 24
_MAX_COLUMNS = 3
_MAX_TITLE = 18

# A sign and an outline for each mark, so that it does not rest on colour.
_LOOKS = {
    "removed": ("\N{MINUS SIGN} ", 'fill="#fde3e1" stroke="#b3261e" stroke-width="1.5" stroke-dasharray="5 3"'),
    "added": ("+ ", 'fill="#dcf3e3" stroke="#1a7f37" stroke-width="2.5"'),
    "changed": ("~ ", 'fill="#fdf0d0" stroke="#9a6700" stroke-width="2" stroke-dasharray="2 2"'),
    None: ("", 'fill="#f1f1f1" stroke="#999"'),
}

Rows = list[list[Box]]


def sketch(panes: Sequence[tuple[str, Scene | None]]) -> str:
    """Labelled scenes side by side. It has its own background, as it cannot know the page's theme."""
    groups, left, height = [], _MARGIN, 0
    for label, scene in panes:
        rows = _rows(_nearest_to_focus(scene)) if scene else []
        width = _COLUMN * max([2, *map(len, rows)])
        drawing = "".join([_text(_caption(label, scene), width / 2, 16), *_drawing(rows, width)])
        groups.append(f'<g transform="translate({left})">{drawing}</g>')
        left, height = left + width + _MARGIN, max(height, _HEADING + _ROW * len(rows) + _MARGIN // 2)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="{height}" font-family="sans-serif" '
        f'font-size="11" text-anchor="middle"><rect width="100%" height="100%" rx="4" fill="#fff"/>'
        f"{''.join(groups)}</svg>"
    )


def _caption(label: str, scene: Scene | None) -> str:
    if scene is None:
        return f"{label}: no such part"
    cut = f"{MAX_BOXES} of {len(scene.boxes)} boxes" if len(scene.boxes) > MAX_BOXES else ""
    return ": ".join(filter(None, [label, cut]))


def _edges(boxes: Sequence[Box]) -> list[tuple[Box, Box]]:
    writers = {wire: box for box in boxes for wire in box.outputs}
    return list(dict.fromkeys((writers[wire], box) for box in boxes for wire in box.inputs if wire in writers))


def _nearest_to_focus(scene: Scene) -> list[Box]:
    if len(scene.boxes) <= MAX_BOXES:
        return scene.boxes
    neighbours = defaultdict(list)
    for one, other in _edges(scene.boxes):
        neighbours[one].append(other)
        neighbours[other].append(one)
    found = scene.focus or scene.boxes[:1]
    for box in found:  # grows breadth first
        found += [other for other in dict.fromkeys(neighbours[box]) if other not in found]
    kept = list(dict.fromkeys([*found, *scene.boxes]))[:MAX_BOXES]
    return [box for box in scene.boxes if box in kept]


def _rows(boxes: Sequence[Box]) -> Rows:
    """From the bottom up, each box in the first row with room above all of its readers."""
    edges = _edges(boxes)
    rows: Rows = []
    level: dict[Box, int] = {}
    for box in reversed(boxes):
        row = max((level[reader] + 1 for writer, reader in edges if writer is box and reader in level), default=0)
        while row < len(rows) and len(rows[row]) == _MAX_COLUMNS:
            row += 1
        if row == len(rows):
            rows.append([])
        rows[row].insert(0, box)
        level[box] = row
    return rows[::-1]


def _drawing(rows: Rows, width: int) -> Iterator[str]:
    tops = {
        box: (width / 2 + (column - (len(row) - 1) / 2) * _COLUMN, _HEADING + level * _ROW)
        for level, row in enumerate(rows)
        for column, box in enumerate(row)
    }
    for writer, reader in _edges(list(tops)):
        (x1, y1), (x2, y2) = tops[writer], tops[reader]
        # An edge that skips rows bows out, or the boxes between would hide it.
        bow = _WIDTH * 1.2 if y2 - y1 > _ROW and x1 == x2 else 0
        path = f"M{x1} {y1 + _HEIGHT}Q{(x1 + x2) / 2 + bow} {(y1 + _HEIGHT + y2) / 2} {x2} {y2}"
        yield f'<path d="{path}" fill="none" stroke="#888"/>'
    for box, (x, y) in tops.items():
        sign, look = _LOOKS[box.mark]
        title = box.title if len(box.title) <= _MAX_TITLE else box.title[: _MAX_TITLE - 1] + "…"
        yield f'<rect x="{x - _WIDTH / 2}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="4" {look}/>'
        yield _text(sign + title, x, y + 14)


def _text(text: str, x: float, y: float) -> str:
    printable = "".join(filter(str.isprintable, text))  # XML has no way to write control characters.
    return f'<text x="{x}" y="{y}" fill="#222">{escape(printable)}</text>'
