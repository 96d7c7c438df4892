"""The one ipywidget behind every panel. It shows a tree of elements, and reports clicks with what was typed."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from nbtools.graph.view import Viewer
from nbtools.widgets.netron.widget import NetronWidget
from nbtools.widgets.workbench.elements import Action, Element

_HERE = Path(__file__).parent
_PANE_HEIGHT = 380


class Surface(anywidget.AnyWidget):
    _esm = (_HERE / "surface.js").read_text(encoding="utf-8")
    _css = (_HERE / "surface.css").read_text(encoding="utf-8")

    # Apart, so that a tick of the progress line does not send a plot again.
    _head = traitlets.Dict().tag(sync=True)
    _body = traitlets.Dict().tag(sync=True)
    _foot = traitlets.Dict().tag(sync=True)
    panes = anywidget.WidgetTrait().tag(sync=True)

    def __init__(self, on_input: Callable[[dict[str, str], str], None], has_panes: bool) -> None:
        super().__init__(panes=NetronWidget(height=_PANE_HEIGHT) if has_panes else None)
        self._on_input = on_input
        self.actions: dict[str, Action] = {}
        """Of the buttons that are on screen and enabled, by key."""
        self.on_msg(self._receive)

    def show(self, head: Element, body: Element, foot: Element, viewer: Viewer | None) -> None:
        elements = [each for region in (head, body, foot) for each in region.walk()]
        self.actions = {each.attributes["data-key"]: each.action for each in elements if each.action}
        if self.panes is not None and self.panes.viewer is not viewer:
            self.panes.viewer = viewer
        with self.hold_sync():
            self._head, self._body, self._foot = head.to_json(), body.to_json(), foot.to_json()

    def close(self) -> None:
        if self.panes is not None:
            self.panes.close()
        super().close()

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        typed = {str(name): str(text) for name, text in message.get("fields", {}).items()}
        self._on_input(typed, str(message.get("click", "")))
