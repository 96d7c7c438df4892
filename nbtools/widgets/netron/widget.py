"""The live widget of a `View` or a `Comparison`."""

from __future__ import annotations

from typing import Any

import anywidget
import ipywidgets
import traitlets

from nbtools.graph.view import View, Viewer
from nbtools.graph.view.viewer import Event
from nbtools.render import to_html
from nbtools.widgets.display import display_with_fallback, format_error
from nbtools.widgets.netron.assets import join_modules, netron_bundle, pack_json, read_asset
from nbtools.widgets.netron.screens import ScreenSerializer


class _NetronAssets(anywidget.AnyWidget):
    """A hidden widget that sends Netron's code to the browser once, as state, so a busy kernel cannot delay it."""

    _esm = "export default {};"
    bundle = traitlets.Bytes().tag(sync=True)
    _shared: _NetronAssets | None = None

    @classmethod
    def shared(cls) -> _NetronAssets:
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(bundle=netron_bundle())
        return cls._shared


class NetronWidget(anywidget.AnyWidget):
    """Shows `viewer` in Netron. Assigning another viewer, or `None`, reuses the iframes, as the workbench does."""

    _esm = join_modules("pane.js", "viewer.js", "widget.js")
    _css = read_asset("viewer.css")

    viewer = traitlets.Instance(Viewer, allow_none=True)
    height = traitlets.Int(460, min=100, help="The height of the panes, in pixels.").tag(sync=True)
    error = traitlets.Unicode().tag(sync=True)

    _netron = traitlets.Instance(_NetronAssets).tag(sync=True, **ipywidgets.widget_serialization)
    _screen = traitlets.Bytes().tag(sync=True)
    _card = traitlets.Any().tag(sync=True)

    # The viewer calls this through its widget, because its layer may not import this package.
    display_with_fallback = staticmethod(display_with_fallback)

    def __init__(self, viewer: Viewer | None = None, **traits: Any) -> None:
        self._screens: ScreenSerializer | None = None
        super().__init__(_netron=_NetronAssets.shared(), **traits)
        self.on_msg(self._receive)
        self.viewer = viewer

    def close(self) -> None:
        self._stop_watching()
        super().close()

    @traitlets.observe("viewer")
    def _on_viewer_change(self, _: object) -> None:
        self._stop_watching()
        if self.viewer is not None:
            self._screens = ScreenSerializer(self.viewer)
            self._unwatch = self.viewer.watch(self._update)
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
                self._screen = pack_json(self._screens.screen(viewer.spot) | {"back": bool(viewer.visited)})
            card = viewer.selected and self._screens.card(viewer.spot, *viewer.selected)
            self._card = card and card | {"html": to_html(viewer.selection)}

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        try:
            if self._screens is not None:
                _handle_message(self._screens, message)
        except Exception as error:
            self.error = format_error(error)
        self.send("done")


def _handle_message(screens: ScreenSerializer, message: dict[str, Any]) -> None:
    """Apply a message from the browser to the viewer. A stale message, about an earlier screen, is ignored."""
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
