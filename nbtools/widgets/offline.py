"""Results as one HTML file that needs no kernel, server or network. Its Netron panes work."""

from __future__ import annotations

from base64 import b64encode
from collections import deque
from collections.abc import Iterable
from html import escape
from string import Template
from typing import Any

from nbtools.graph.view import Viewer
from nbtools.graph.view.details import Memo, details_of
from nbtools.graph.view.viewer import Spot
from nbtools.render import to_html
from nbtools.render.page import printable
from nbtools.widgets.netron.assets import netron_bundle, own_file, packed, script
from nbtools.widgets.netron.screens import Screens

# For each viewer, beyond its opening screen and the first place of every diff entry. A box takes about 100 bytes.
MAX_BOXES = 6000


def document(results: Iterable[object], title: str) -> str:
    """`results` in order. A `View` or a `Comparison` becomes panes, and any other result or `Page` its HTML."""
    results = list(results)
    has_panes = any(isinstance(result, Viewer) for result in results)
    memo: Memo = {}
    return Template(own_file("offline.html")).substitute(
        title=escape(printable(title)),
        style=own_file("viewer.css"),
        sections="\n".join(f"<section>{_section(result, memo)}</section>" for result in results),
        netron=_netron() if has_panes else "",
    )


def _section(result: object, memo: Memo) -> str:
    if not isinstance(result, Viewer):
        return to_html(result)
    # The static form stays where scripts are switched off, as in a mail preview.
    return f'<div class="nbtools-offline">{to_html(result)}{_embedded(packed(_Recording(result, memo).json))}</div>'


def _netron() -> str:
    return (
        f"<footer><details><summary>Graphs are drawn by Netron, with dagre and ONNX. Licences</summary>"
        f"<pre>{escape(own_file('NOTICE.txt'))}</pre></details></footer>"
        + _embedded(netron_bundle(), ' id="netron"')
        + f'<script type="module">{script("pane.js", "viewer.js", "offline.js")}</script>'
    )


def _embedded(data: bytes, attributes: str = "") -> str:
    return f'<script type="application/gzip"{attributes}>{b64encode(data).decode()}</script>'


class _Recording:
    """The screens that clicks can reach, nearest first, and the card of every box on them."""

    def __init__(self, viewer: Viewer, memo: Memo) -> None:
        self._viewer, self._maker, self._memo = viewer, Screens(viewer), memo
        self._screens: dict[str, Any] = {}
        self._cards: dict[str, list[Any]] = {}
        self._html: list[str] = []
        self._known: dict[object, int] = {}
        self._explore()
        start = self._maker.address(viewer.spot)
        self.json = {"start": start, "screens": self._screens, "cards": self._cards, "html": self._html}

    def _explore(self) -> None:
        viewer = self._viewer
        essential = [viewer.spot, *(link.spot for link in viewer.entry_links(viewer.spot))]
        waiting = deque([*essential, *map(viewer.whole, viewer.parts)])
        boxes = 0
        while waiting:
            spot = waiting.popleft()
            if self._maker.address(spot) not in self._screens and (boxes < MAX_BOXES or spot in essential):
                boxes += self._record(spot)
                waiting += self._onward(spot)

    def _record(self, spot: Spot) -> int:
        address = self._maker.address(spot)
        self._screens[address] = self._maker.screen(spot)
        cards = self._cards[address] = []
        for pane in range(len(self._viewer.sides)):
            for box in scene.boxes if (scene := self._viewer.scene(spot, pane)) else []:
                if (key := (pane, box.content)) not in self._known:  # A node is on many screens.
                    self._known[key] = len(self._html)
                    self._html.append(to_html(details_of(box, self._memo)))
                cards.append(self._maker.card(spot, pane, box) | {"html": self._known[key]})
        return len(cards)

    def _onward(self, spot: Spot) -> Iterable[Spot]:
        """Every link but those to a node's neighbours, of which there is one for each node."""
        viewer = self._viewer
        yield from (link.spot for link in viewer.instance_links(spot))
        for pane in range(len(viewer.sides)):
            for box in scene.boxes if (scene := viewer.scene(spot, pane)) else []:
                yield from (viewer.spot_of(pane, place) for place in box.insides)
            yield from (link.spot for link in viewer.trail(spot, pane))
