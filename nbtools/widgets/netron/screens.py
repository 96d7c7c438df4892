"""Serialize a viewer to the JSON that viewer.js draws, for both the live widget and the offline file."""

from __future__ import annotations

import sys
import uuid
from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import Any

from nbtools.base.wording import format_count
from nbtools.graph.numbers.results import Numbers, Overlay
from nbtools.graph.view import Comparison, Viewer
from nbtools.graph.view.excerpt import excerpt
from nbtools.graph.view.scene import get_weight
from nbtools.graph.view.search import Match
from nbtools.graph.view.shading import shade_scene, tabulate_overlay
from nbtools.graph.view.viewer import Link, Selected, ViewPosition
from nbtools.render.page import describe, printable

Json = dict[str, Any]

OVERLAY_LABELS = {"time": "Time", "flops": "FLOPs", "bytes": "Bytes", "range": "Activation range", "error": "Error"}
_MAX_MATCHES = 50
_MAX_ROWS = 1000
_MAX_TOKENS = 40


class ScreenSerializer:
    """Builds the JSON of screens and cards. The browser knows a `ViewPosition` only by the address given to it here."""

    def __init__(self, viewer: Viewer) -> None:
        self.viewer = viewer
        self.spots: dict[str, ViewPosition] = {}
        self._addresses: dict[ViewPosition, str] = {}
        self._prefix = uuid.uuid4().hex[:6]  # so that a late click on one viewer cannot move the next

    def address(self, spot: ViewPosition) -> str:
        """Return the opaque id of `spot`, and assign one on first use."""
        if spot not in self._addresses:
            self._addresses[spot] = f"{self._prefix}-{len(self.spots)}"
            self.spots[self._addresses[spot]] = spot
        return self._addresses[spot]

    def screen(self, spot: ViewPosition) -> Json:
        """Serialize the toolbar, the diff entries and the panes at `spot`."""
        viewer = self.viewer
        return {
            "address": self.address(spot),
            "title": describe(viewer.diff).title if isinstance(viewer, Comparison) else "",
            "parts": self._links(viewer.part_links(spot)),
            "entries": self._links(viewer.entry_links(spot)),
            "remarks": viewer.remarks(spot),
            "instances": self._links(viewer.instance_links(spot)),
            "panes": [self._pane(spot, pane) for pane in range(len(viewer.sides))],
        }

    def card(self, spot: ViewPosition, selected: Selected) -> Json:
        """Serialize what the selection highlights, and the links of its card. The caller adds the contents."""
        pane, box, value = selected.pane, selected.box, selected.value
        scene = self.viewer.scene(spot, pane)
        assert scene is not None
        is_edge = value is not None and get_weight(value) is None
        # A module that is selected as a whole has no box of its own.
        boxes = [] if box is None else [box] if box in scene.boxes else scene.boxes
        return {
            "at": self.address(spot),
            "pane": pane,
            "boxes": [each.name for each in boxes],
            "edges": [name for edge, name in scene.edge_names.items() if edge.value is value] if is_edge else [],
            "centred": selected.is_centred,
            "links": self._links(self.viewer.box_links(spot, pane, box)) if box else [],
        }

    def shading(self, spot: ViewPosition, overlay: Overlay) -> Json:
        """Serialize the colours of the boxes at `spot`, and their legend."""
        scene = self.viewer.scene(spot, 0)
        assert scene is not None
        shading = shade_scene(scene, overlay)
        shades = [(shade.box, shade.level, shade.text) for shade in shading.shades]
        return {"at": self.address(spot), "shades": shades, "legend": shading.legend}

    def overlay(self, overlay: Overlay) -> Json:
        """Serialize what an overlay has in common on all screens: its title, its remark and its table."""
        rows = tabulate_overlay(self.viewer.sides[0], overlay)
        table = {
            "headings": ["Module or node", "Nodes", OVERLAY_LABELS[overlay.name]],
            "rows": [
                {
                    "name": row.name,
                    "kind": row.kind,
                    "nodes": row.nodes,
                    "number": min(float(row.number), sys.float_info.max),  # JSON has no infinity.
                    "text": overlay.format_number(row.number),
                    "share": "" if row.share is None else f"{row.share:.0%}",
                }
                for row in rows[:_MAX_ROWS]
            ],
            "note": f"The largest {_MAX_ROWS:,} of {len(rows):,}" if rows[_MAX_ROWS:] else "",
        }
        remark = f"On {overlay.source}. A module shows the {overlay.fold} of its nodes. {overlay.note}"
        return {"title": overlay.title, "remark": printable(remark.strip()), "table": table}

    def _pane(self, spot: ViewPosition, pane: int) -> Json:
        viewer = self.viewer
        heading = {"label": viewer.sides[pane].label, "trail": self._links(viewer.trail(spot, pane))}
        if (scene := viewer.scene(spot, pane)) is None:
            return heading | {"size": "", "drawing": None}
        drawing = {
            "model": b64encode(excerpt(scene, lambda place: self.address(viewer.spot_of(pane, place)))).decode(),
            "marks": [(box.name, box.mark) for box in scene.boxes if box.mark],
            "focus": [box.name for box in scene.focus],
            "compared": isinstance(viewer, Comparison),
        }
        return heading | {"size": format_count(len(scene.nodes), "node"), "drawing": drawing}

    def _links(self, links: Iterable[Link]) -> list[Json]:
        return [
            {"label": link.label, "note": link.note, "current": link.current, "to": self.address(link.spot)}
            for link in links
        ]


def serialize_matches(matches: Sequence[Match], viewer: Viewer) -> Json:
    """Serialize the best matches of a search. Each says which graph it is in, if there are several."""

    def serialize(match: Match) -> Json:
        only_before = "only before" if match.pane < len(viewer.sides) - 1 else ""
        notes = (match.note, match.part if viewer.parts[1:] else "", only_before)
        return {"name": match.name, "kind": match.kind, "note": printable(" · ".join(filter(None, notes)))}

    listed = [serialize(match) | {"position": position} for position, match in enumerate(matches[:_MAX_MATCHES])]
    return {"matches": listed, "more": len(matches) - len(listed)}


def serialize_step(numbers: Numbers) -> Json:
    """Serialize where a run stands: its step, its tokens so far, and how full the KV cache is."""
    step, steps = numbers.step, numbers.steps
    cache = None
    if (length := step.cache_length) is not None:
        capacity = step.cache_capacity or max(each.step.cache_length or 0 for each in steps)
        filled = f"{length:,} of {capacity:,} positions" if step.cache_capacity else format_count(length, "position")
        cache = {"length": length, "capacity": capacity, "text": f"KV cache: {filled}"}
    tokens = ["…", *step.tokens[-_MAX_TOKENS:]] if step.tokens[_MAX_TOKENS:] else step.tokens
    return {
        "number": next(number for number, each in enumerate(steps) if each is numbers),
        "count": len(steps),
        "label": step.label,
        "source": printable(numbers.source),
        "tokens": list(map(format_token, tokens)),
        "fresh": step.new_tokens,
        "cache": cache,
    }


def format_token(token: str) -> str:
    """Write a token so that it can be seen on one line."""
    return printable(token).replace("\n", "\\n").replace("\t", "\\t")
