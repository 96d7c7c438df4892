"""The ipywidget behind every control."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from nbtools.graph.view import Viewer
from nbtools.widgets.netron.widget import NetronWidget
from nbtools.widgets.scripts import bundle_script
from nbtools.widgets.workbench.dom.elements import Action, Element

_HERE = Path(__file__).parent
_PANE_HEIGHT = 420


class DomWidget(anywidget.AnyWidget):
    """Shows a tree of elements, and calls `on_input` with the fields' contents and the clicked button's key.

    `on_upload` gets each message of `uploads.js` with its bytes, and returns whether it wants more of that file.
    """

    _esm = bundle_script("workbench/dom/widget.js")
    _css = "".join((_HERE / name).read_text(encoding="utf-8") for name in ("widget.css", "prompts.css"))

    # Separate traits, so that updating the progress line does not resend a plot.
    _head = traitlets.Dict().tag(sync=True)
    _body = traitlets.Dict().tag(sync=True)
    _foot = traitlets.Dict().tag(sync=True)
    panes = anywidget.WidgetTrait().tag(sync=True)

    def __init__(
        self,
        on_input: Callable[[dict[str, str], str], None],
        on_upload: Callable[[dict[str, Any], list[Any]], bool],
        has_panes: bool,
    ) -> None:
        super().__init__(panes=NetronWidget(height=_PANE_HEIGHT) if has_panes else None)
        self._on_input, self._on_upload = on_input, on_upload
        self.actions: dict[str, Action] = {}
        """The actions of the enabled buttons on screen, by key."""
        self.on_msg(self._receive)

    def show(self, head: Element, body: Element, foot: Element, viewer: Viewer | None) -> None:
        """Send the three regions to the browser, and show `viewer` in the embedded Netron panes."""
        elements = [each for region in (head, body, foot) for each in region.walk()]
        self.actions = {each.attributes["data-key"]: each.action for each in elements if each.action}
        if self.panes is not None and self.panes.viewer is not viewer:
            self.panes.viewer = viewer
        with self.hold_sync():
            # The head says when a job has ended, so it comes last, after the job's result.
            self._body, self._foot, self._head = body.to_json(), foot.to_json(), head.to_json()

    def close(self) -> None:
        if self.panes is not None:
            self.panes.close()
        super().close()

    def _receive(self, _widget: object, message: dict[str, Any], buffers: list[Any]) -> None:
        if upload := message.get("upload"):
            self.send({"upload": {"key": upload.get("key"), "wantsMore": self._on_upload(upload, buffers)}})
            return
        fields = {str(name): str(text) for name, text in message.get("fields", {}).items()}
        clicked = str(message.get("click", ""))
        self._on_input(fields, clicked)
        if clicked:
            self.send({"clicked": clicked})  # Without this answer, the browser says that the kernel is busy.
