"""The live widget of a `View` or a `Comparison`."""

from __future__ import annotations

from typing import Any

import anywidget
import ipywidgets
import traitlets

from nbtools.graph.view import View, Viewer
from nbtools.graph.view.viewer import Event
from nbtools.render import to_html
from nbtools.widgets import saved
from nbtools.widgets.errors import message_of
from nbtools.widgets.netron.assets import netron_bundle, own_file, packed, script
from nbtools.widgets.netron.screens import Screens


class _Netron(anywidget.AnyWidget):
    """Never displayed. It carries Netron to the browser once, as state, which a busy kernel cannot hold up."""

    _esm = "export default {};"
    bundle = traitlets.Bytes().tag(sync=True)
    _shared: _Netron | None = None

    @classmethod
    def shared(cls) -> _Netron:
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(bundle=netron_bundle())
        return cls._shared


class NetronWidget(anywidget.AnyWidget):
    """Draws `viewer`. Assigning another one, or `None`, reuses the frames, which is how a larger widget embeds this."""

    _esm = script("pane.js", "viewer.js", "widget.js")
    _css = own_file("viewer.css")

    viewer = traitlets.Instance(Viewer, allow_none=True)
    height = traitlets.Int(460, min=100, help="Of the panes, in pixels.").tag(sync=True)
    error = traitlets.Unicode().tag(sync=True)

    _netron = traitlets.Instance(_Netron).tag(sync=True, **ipywidgets.widget_serialization)
    _screen = traitlets.Bytes().tag(sync=True)
    _card = traitlets.Any().tag(sync=True)

    display_with_fallback = staticmethod(saved.display_with_fallback)  # for the viewer, which may not import it

    def __init__(self, viewer: Viewer | None = None, **traits: Any) -> None:
        self._screens: Screens | None = None
        super().__init__(_netron=_Netron.shared(), **traits)
        self.on_msg(self._receive)
        self.viewer = viewer

    def close(self) -> None:
        self._stop_watching()
        super().close()

    @traitlets.observe("viewer")
    def _adopt(self, _: object) -> None:
        self._stop_watching()
        if self.viewer is not None:
            self._screens, self._unwatch = Screens(self.viewer), self.viewer.watch(self._update)
        self._update("moved")

    def _stop_watching(self) -> None:
        if self._screens is not None:
            self._unwatch()
            self._screens = None

    def _update(self, event: Event) -> None:
        with self.hold_sync():
            self.error = ""
            if self._screens is None:
                self._screen, self._card = b"", None
                return
            viewer = self._screens.viewer
            if event == "moved":
                self._screen = packed(self._screens.screen(viewer.spot) | {"back": bool(viewer.visited)})
            card = viewer.selected and self._screens.card(viewer.spot, *viewer.selected)
            self._card = card and card | {"html": to_html(viewer.selection)}

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        try:
            if self._screens is not None:
                _act(self._screens, message)
        except Exception as error:
            self.error = message_of(error)
        self.send("done")


def _act(screens: Screens, message: dict[str, Any]) -> None:
    viewer = screens.viewer
    match message:
        case {"go": str(address)} if address in screens.spots:
            viewer.go(screens.spots[address])
        case {"back": True}:
            viewer.back()
        case {"select": str() | None as name, "pane": int(pane), "at": at} if at == screens.address(viewer.spot):
            viewer.select(name, pane)
        case {"find": str(name)} if isinstance(viewer, View):
            viewer.find(name)
