"""Serialize a viewer to the JSON that viewer.js draws, for both the live widget and the offline file."""

from __future__ import annotations

import uuid
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from nbtools.base.wording import format_count
from nbtools.graph.view import Comparison, View, Viewer
from nbtools.graph.view.excerpt import excerpt
from nbtools.graph.view.scene import Box
from nbtools.graph.view.viewer import Link, ViewPosition
from nbtools.render.page import describe

Json = dict[str, Any]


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
            "searchable": isinstance(viewer, View),
            "parts": self._links(viewer.part_links(spot)),
            "entries": self._links(viewer.entry_links(spot)),
            "remarks": viewer.remarks(spot),
            "instances": self._links(viewer.instance_links(spot)),
            "panes": [self._pane(spot, pane) for pane in range(len(viewer.sides))],
        }

    def card(self, spot: ViewPosition, pane: int, box: Box) -> Json:
        """Serialize the card that a click on `box` opens. The caller adds the details as `html`."""
        return {"pane": pane, "box": box.name, "links": self._links(self.viewer.box_links(spot, pane, box))}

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
