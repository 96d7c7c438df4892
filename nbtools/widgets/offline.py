"""Build one self-contained HTML file from results. Its Netron panes work with no kernel, server or network."""

from __future__ import annotations

from base64 import b64encode
from collections import deque
from collections.abc import Iterable
from html import escape
from string import Template
from typing import Any

import onnx_ir as ir

from nbtools.graph.view import View, Viewer
from nbtools.graph.view.details import Memo, describe_node
from nbtools.graph.view.index import list_module_ancestors
from nbtools.graph.view.viewer import Selected, ViewPosition
from nbtools.render import to_html
from nbtools.render.page import printable
from nbtools.widgets.netron.assets import netron_bundle, pack_json, read_asset
from nbtools.widgets.netron.screens import OVERLAY_LABELS, ScreenSerializer
from nbtools.widgets.scripts import bundle_script

# Per viewer. The opening screen and the first instance of each diff entry are always kept. A box takes about 100 bytes.
MAX_BOXES = 6000


def document(results: Iterable[object], title: str) -> str:
    """Render `results` in order. A `View` or a `Comparison` becomes Netron panes, and anything else static HTML."""
    results = list(results)
    has_panes = any(isinstance(result, Viewer) for result in results)
    memo: Memo = {}
    return Template(read_asset("offline.html")).substitute(
        title=escape(printable(title)),
        style=read_asset("viewer.css"),
        sections="\n".join(f"<section>{_render_section(result, memo)}</section>" for result in results),
        netron=_embed_netron() if has_panes else "",
    )


def _render_section(result: object, memo: Memo) -> str:
    if not isinstance(result, Viewer):
        return to_html(result)
    # The static HTML remains visible where scripts are disabled, as in a mail preview.
    screens = _embed_bytes(pack_json(_PrerenderedViewer(result, memo).json))
    return f'<div class="nbtools-offline">{to_html(result)}{screens}</div>'


def _embed_netron() -> str:
    """Return the HTML that holds Netron's code and licences, and starts the viewers."""
    return (
        f"<footer><details><summary>Graphs are drawn by Netron, with dagre and ONNX. Licences</summary>"
        f"<pre>{escape(read_asset('NOTICE.txt'))}</pre></details></footer>"
        + _embed_bytes(netron_bundle(), ' id="netron"')
        + f'<script type="module">{bundle_script("netron/offline.js")}</script>'
    )


def _embed_bytes(data: bytes, attributes: str = "") -> str:
    return f'<script type="application/gzip"{attributes}>{b64encode(data).decode()}</script>'


class _PrerenderedViewer:
    """The screens that clicks can reach, breadth first, and the details card of every box on them."""

    def __init__(self, viewer: Viewer, memo: Memo) -> None:
        self._viewer = viewer
        self._serializer = ScreenSerializer(viewer)
        self._memo = memo
        self._screens: dict[str, Any] = {}
        self._cards: dict[str, list[Any]] = {}
        self._html: list[str] = []
        self._html_indices: dict[object, int] = {}
        self._explore()
        start = self._serializer.address(viewer.spot)
        self.json = {"start": start, "screens": self._screens, "cards": self._cards, "html": self._html}
        self.json |= self._record_overlays()

    def _record_overlays(self) -> dict[str, Any]:
        """Serialize the overlays that a view has computed, with their colours on each screen."""
        serializer, view = self._serializer, self._viewer
        if not isinstance(view, View) or not (view.overlays or view.missing_overlays):
            return {}
        spots = {address: serializer.spots[address] for address in self._screens}
        return {
            "choices": [each for each in OVERLAY_LABELS.items() if each[0] in {*view.overlays, *view.missing_overlays}],
            "missing": view.missing_overlays,
            "picked": view.overlay.name if view.overlay else None,
            "overlays": {name: serializer.overlay(overlay) for name, overlay in view.overlays.items()},
            "shadings": {
                name: {address: serializer.shading(spot, overlay) for address, spot in spots.items()}
                for name, overlay in view.overlays.items()
            },
            "modules": list(self._find_row_screens(view, spots).items()),
        }

    def _find_row_screens(self, view: View, spots: dict[str, ViewPosition]) -> dict[str, str]:
        """Find the screen that each row of an overlay's table leads to: its own, or the first that draws its nodes."""
        found: dict[str, str] = {}
        for address, spot in spots.items():
            scene = view.scene(spot, 0)
            assert scene is not None
            drawn = [box.content for box in scene.boxes if isinstance(box.content, ir.Node)]
            modules = [path for node in drawn for path in list_module_ancestors(scene.index.modules[node])]
            names = [*modules, *(scene.index.names[node] for node in drawn if not scene.index.modules[node])]
            found |= dict.fromkeys((name for name in names if name not in found), address)
            found[scene.region.module] = address
        return found

    def _explore(self) -> None:
        viewer = self._viewer
        essential = [viewer.spot, *(link.spot for link in viewer.entry_links(viewer.spot))]
        waiting = deque([*essential, *map(viewer.whole, viewer.parts)])
        boxes = 0
        while waiting:
            spot = waiting.popleft()
            if self._serializer.address(spot) not in self._screens and (boxes < MAX_BOXES or spot in essential):
                boxes += self._record(spot)
                waiting += self._find_linked_spots(spot)

    def _record(self, spot: ViewPosition) -> int:
        """Store the screen at `spot` with its cards, and return how many boxes it has."""
        address = self._serializer.address(spot)
        self._screens[address] = self._serializer.screen(spot)
        cards = self._cards[address] = []
        for pane in range(len(self._viewer.sides)):
            if (scene := self._viewer.scene(spot, pane)) is None:
                continue
            for box in scene.boxes:
                if (key := (pane, box.content)) not in self._html_indices:  # A node is on many screens.
                    self._html_indices[key] = len(self._html)
                    self._html.append(to_html(describe_node(box, self._memo)))
                outputs = [scene.edge_names[edge] for edge in box.outputs]  # A click on one opens this card too.
                card = self._serializer.card(spot, Selected(pane, box))
                cards.append(card | {"html": self._html_indices[key], "outputs": outputs, "number": len(cards)})
        return len(cards)

    def _find_linked_spots(self, spot: ViewPosition) -> Iterable[ViewPosition]:
        """Yield the targets of all links on a screen, except those to a node's neighbours, which are too many."""
        viewer = self._viewer
        yield from (link.spot for link in viewer.instance_links(spot))
        for pane in range(len(viewer.sides)):
            for box in scene.boxes if (scene := viewer.scene(spot, pane)) else []:
                yield from (viewer.spot_of(pane, place) for place in box.insides)
            yield from (link.spot for link in viewer.trail(spot, pane))
