"""The live widget of a `View` or a `Comparison`."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import anywidget
import ipywidgets
import traitlets

from nbtools.base.errors import Error
from nbtools.graph.view import View, Viewer
from nbtools.graph.view.hosts import EditForm, EditPreview
from nbtools.graph.view.viewer import Event
from nbtools.render.page import printable
from nbtools.render.results.parity import tone_of
from nbtools.widgets.advice import reword_advice
from nbtools.widgets.display import display_with_fallback, format_error
from nbtools.widgets.jobs import KERNEL_LOCK, BackgroundJob, Cancelled, shield_from_cancel
from nbtools.widgets.netron.assets import netron_bundle, pack_json, read_asset
from nbtools.widgets.netron.cards import Card
from nbtools.widgets.netron.run_form import list_run_fields, read_run_fields
from nbtools.widgets.netron.screens import OVERLAY_LABELS, Json, ScreenSerializer, serialize_matches, serialize_step
from nbtools.widgets.scripts import bundle_script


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
    """Shows `viewer` in Netron. Assigning another viewer, or `None`, reuses the iframes, as the workbench does.

    Moving, selecting and searching are answered at once. Whatever runs the model or edits it is queued as a job.
    """

    _esm = bundle_script("netron/widget.js")
    _css = read_asset("viewer.css")

    viewer = traitlets.Instance(Viewer, allow_none=True)
    height = traitlets.Int(520, min=100, help="The height of the panes, in pixels.").tag(sync=True)
    error = traitlets.Unicode().tag(sync=True)

    # Separate traits, so that the progress line does not resend a heat map, nor a card the graph.
    _netron = traitlets.Instance(_NetronAssets).tag(sync=True, **ipywidgets.widget_serialization)
    _screen = traitlets.Bytes().tag(sync=True)
    _card = traitlets.Bytes().tag(sync=True)
    _tools = traitlets.Bytes().tag(sync=True)
    _status = traitlets.Unicode().tag(sync=True)

    # The viewer calls this through its widget, because its layer may not import this package.
    display_with_fallback = staticmethod(display_with_fallback)

    def __init__(self, viewer: Viewer | None = None, **traits: Any) -> None:
        self._lock = threading.RLock()
        self._watched: list[Callable[[], None]] = []
        self._screens: dict[Viewer, ScreenSerializer] = {}
        self._cards: dict[Viewer, Card] = {}
        self._drawn: tuple[object, ...] = ()
        self._overlay: tuple[object, Json] | None = None
        self._sides: object = None
        self._typed: WeakKeyDictionary[View, tuple[object, dict[str, str]]] = WeakKeyDictionary()
        self._tab = "Numbers"
        self._waiting: deque[tuple[str, Callable[[], object]]] = deque()
        self._job: BackgroundJob | None = None
        self._is_changing_session = False
        super().__init__(_netron=_NetronAssets.shared(), **traits)
        self.on_msg(self._receive)
        KERNEL_LOCK.watch_cells(self)
        self.viewer = viewer

    def close(self) -> None:
        if self.comm is not None:
            self._cancel()
            self.viewer = None
        super().close()

    def redraw(self) -> None:
        """Send the viewer's state to the browser, and fetch the numbers that it lacks."""
        with self._lock, self.hold_sync(), shield_from_cancel():
            try:
                self._draw()
            except Exception as error:
                # This may run in the user's cell, which is not at fault.
                self.error = format_error(error)
            self._start_next_job()

    @property
    def _shown(self) -> Viewer | None:
        """The viewer in the panes: while an edit is previewed, its comparison."""
        viewer = self.viewer
        return viewer.preview.comparison if isinstance(viewer, View) and viewer.preview else viewer

    @traitlets.validate("error")
    def _reword_error(self, proposal: Any) -> str:
        return reword_advice(proposal["value"])

    @traitlets.observe("viewer")
    def _on_viewer_change(self, _: object) -> None:
        self._waiting.clear()
        self._on_event("moved")

    def _on_event(self, event: Event) -> None:
        if event != "updated":
            self.error = ""
        self.redraw()

    def _draw(self) -> None:
        self._watch_viewers()
        if (shown := self._shown) is None:
            self._screen = self._card = self._tools = b""
            self._drawn, self._overlay, self._sides = (), None, None
            return
        screens = self._screens[shown]
        if self._drawn != (drawn := (screens, shown.spot, bool(shown.visited))):
            screen: Json = screens.screen(shown.spot) | {"back": bool(shown.visited)}
            if self._drawn[:1] == (screens,) and self._sides is not shown.sides:
                # The view has followed its session, and the pane stays on the boxes that are in sight.
                screen["panes"][0]["drawing"]["keepsPlace"] = True
            self._screen, self._drawn, self._sides = pack_json(screen), drawn, shown.sides
        card = self._get_card(shown)
        self._card = pack_json(card.serialize(screens)) if card else b""
        self._tools = pack_json({"searchable": True} | self._serialize_tools(screens))

    def _watch_viewers(self) -> None:
        """Follow the viewer and its preview, and let go of all others."""
        viewers = list(dict.fromkeys(each for each in (self.viewer, self._shown) if each is not None))
        if viewers != list(self._screens):
            for stop in self._watched:
                stop()
            self._watched = [each.watch(self._on_event) for each in viewers]
            if isinstance(self.viewer, View) and self.viewer.editor:
                self._watched.append(self.viewer.editor.observe(self.redraw))
            self._screens = {each: self._screens.get(each) or ScreenSerializer(each) for each in viewers}
            self._cards = {each: card for each, card in self._cards.items() if each in viewers}

    def _get_card(self, viewer: Viewer) -> Card | None:
        """Get the card of the selection. A new one opens on the tab that was last in use, if that has anything."""
        if (selected := viewer.selected) is None:
            return None
        if viewer not in self._cards or self._cards[viewer].selected is not selected:
            has_run = isinstance(viewer, View) and (viewer.numbers is not None or viewer.has_outdated_run)
            has_numbers = has_run or selected.value is not None
            tab = "Details" if self._tab == "Numbers" and not has_numbers else self._tab
            self._cards[viewer] = Card(viewer, selected, tab)
        return self._cards[viewer]

    def _serialize_tools(self, screens: ScreenSerializer) -> Json:
        if not isinstance(view := self.viewer, View):
            return {}
        tools: Json = {}
        # The view's own Apply or Undo is about to follow the session.
        if view.editor and not view.editor.is_current and not self._is_changing_session:
            what = "This preview was made on" if view.preview else "This view shows"
            tools["old"] = (
                f"Old: {what} an earlier state ({view.editor.inspector.state_name}). The session has changed."
            )
        if view.preview:
            return tools | {"preview": _serialize_preview(view.preview)}
        tools["overlays"] = list(OVERLAY_LABELS.items()) if view.can_measure else []
        if view.inspector is not None:
            tools["fields"] = list(map(asdict, list_run_fields(view.inspector.task)))
        if view.numbers is not None:
            tools["step"] = serialize_step(view.numbers) | self._serialize_run_origin(view)
        if (overlay := view.overlay) is not None:
            if self._overlay is None or self._overlay[0] is not overlay:
                self._overlay = overlay, screens.overlay(overlay)
            tools |= {"picked": overlay.name, "overlay": self._overlay[1] | screens.shading(view.spot, overlay)}
        if view.editor is not None and view.editor.is_current:
            tools |= {"undo": view.editor.undoable, "redo": view.editor.redoable}
        return tools

    def _serialize_run_origin(self, view: View) -> Json:
        """Say what the numbers came from. `texts` are the fields that ran, which running.js compares with its own."""
        call, texts = self._typed.get(view, (None, None))
        settings = [f"{name}={value!r:.60}" for name, value in (view.call[1] if view.call else {}).items()]
        names = [view.inspector.state_name] if view.inspector else []
        return {
            "origin": printable(" · ".join([*names, *settings])),
            "texts": texts if call is view.call else None,
            "hasOldOptions": view.has_old_options,
        }

    def _run_typed(self, view: View, texts: dict[str, str]) -> None:
        assert view.inspector is not None
        inputs, keywords = read_run_fields(view.inspector.task, texts)
        view.run(inputs, **keywords)
        self._typed[view] = view.call, texts

    def _change_session(self, view: View, change: Callable[[], None]) -> None:
        self._is_changing_session = True
        try:
            change()
            with shield_from_cancel():
                view.follow_session()
        finally:
            self._is_changing_session = False

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        answer: Json = {}
        with self._lock:
            try:
                if (shown := self._shown) is not None:
                    answer = self._handle_message(shown, message) or {}
            except Exception as error:
                self.error = format_error(error)
            if not answer:
                self.redraw()
        self.send({"matches": [], "id": message.get("id"), **answer})

    def _handle_message(self, shown: Viewer, message: dict[str, Any]) -> Json | None:
        """Apply a message from the browser. A stale one, about an earlier screen or card, is ignored."""
        screens, card = self._screens[shown], self._get_card(shown)
        is_current = message.get("at") == screens.address(shown.spot)
        match message:
            case {"go": str(address)} if address in screens.spots:
                shown.go(screens.spots[address])
            case {"back": True}:
                shown.back()
            case {"select": str() | None as name, "pane": int(pane)} if is_current:
                shown.select(name, pane)
            case {"edge": str(name), "pane": int(pane)} if is_current:
                shown.select_edge(name, pane)
            case {"search": str(text)}:
                return serialize_matches(shown.search(text), shown)
            case {"complete": str(text), "field": str(name)} if card is not None:
                return serialize_matches(card.complete_field(name, text), shown)
            case {"reveal": str(text), "position": int(position)}:
                shown.reveal(shown.search(text)[position])
            case {"reveal": str(text)}:
                shown.reveal(next((each for each in shown.search(text) if each.kind == message.get("kind")), text))
            case {"cancel": True}:
                self._cancel()
            case {"card": number} if card is not None and number == card.number:
                self._handle_card_message(card, message)
            case _ if isinstance(self.viewer, View):
                self._handle_view_message(self.viewer, message)
        return None

    def _handle_card_message(self, card: Card, message: dict[str, Any]) -> None:
        match message:
            case {"tab": tab} if tab in card.tabs:
                card.tab = self._tab = tab
            case {"subject": int(position)}:
                card.pick_subject(position)
            case {"index": list(index)}:
                card.index = tuple(map(int, index))
            case {"attribute": str(name), "page": int(page)}:
                card.pages[name] = page
            case {"edit": int(position)}:
                card.pick_edit(position)
            case {"texts": dict(texts)} if card.edit is not None and isinstance(card.viewer, View):
                card.texts, card.refusal = {str(name): str(text) for name, text in texts.items()}, ""
                if message.get("preview"):
                    self._queue("Previewing", _preview_edit, card.viewer, card, card.edit, card.texts)

    def _handle_view_message(self, view: View, message: dict[str, Any]) -> None:
        editor = view.editor
        match message:
            case {"run": dict(texts)} if view.inspector is not None:
                self._tab = "Numbers"
                if card := self._get_card(view):
                    card.tab = "Numbers"
                self._queue("Running", self._run_typed, view, {str(name): str(text) for name, text in texts.items()})
            case {"step": int(number)}:
                self._queue("Stepping", view.show_step, number)
            case {"overlay": str() | None as name}:
                self._queue("Measuring the overlay", view.set_overlay, name)
            case {"discard": True}:
                self._cancel()
                view.set_preview(None)
            case {"apply": True} if editor is not None and view.preview:
                self._queue("Applying", self._change_session, view, partial(editor.apply, view.preview))
            case {"history": "undo" | "redo" as move} if editor is not None:
                self._queue(f"{move.capitalize()}ing", self._change_session, view, getattr(editor, move))
            case {"follow": True}:
                self._cancel()
                self._queue("Moving", view.follow_session)

    def _queue(self, title: str, work: Callable[..., object], *args: Any) -> None:
        self.error = ""
        self._waiting.append((title, partial(work, *args)))

    def _cancel(self) -> None:
        self._waiting.clear()
        if job := self._job:
            job.cancel()

    def _start_next_job(self) -> None:
        if self._job is None and (following := self._take_next_job()):
            self._job = BackgroundJob(*following, self._show_status, self._on_job_end)
            self._job.start()
        self._show_status()

    def _take_next_job(self) -> tuple[str, Callable[[], object]] | None:
        """Take what the user asked for, or else what the state on display still lacks."""
        if self._waiting:
            return self._waiting.popleft()
        if isinstance(view := self.viewer, View) and view.has_outdated_run:
            return "Running the input again", view.repeat_run
        card = None if (shown := self._shown) is None else self._get_card(shown)
        return ("Reading the numbers", card.fetch_numbers) if card and card.needs_numbers else None

    def _show_status(self) -> None:
        with self._lock:
            if (job := self._job) is None:
                self._status = ""
                return
            activity = "stopping at the next safe point" if job.is_cancelled else job.activity
            self._status = printable(f"{': '.join(filter(None, [job.title, activity]))} ({job.seconds:.0f} s)")

    def _on_job_end(self, raised: BaseException | None) -> None:
        with self._lock:
            self._job = None
            if raised is not None and not isinstance(raised, Cancelled):
                self.error = format_error(raised)
            self.redraw()


def _preview_edit(view: View, card: Card, edit: EditForm, texts: dict[str, str]) -> None:
    """Show the diff at once, and add the parity when it is measured. A refusal goes on the card, beside the form."""
    assert view.editor is not None
    try:
        preview = view.editor.preview(edit, texts)
    except Error as error:
        card.refusal = format_error(error)
        return
    view.set_preview(preview)
    try:
        checked = view.editor.check_parity(preview)
    except Cancelled:
        checked = replace(preview, obstacle="Parity is not known: its check was cancelled.")
    if view.preview is preview:
        view.set_preview(checked)


def _serialize_preview(preview: EditPreview) -> Json:
    parity = preview.parity
    verdict = preview.obstacle or "Parity is not known yet." if parity is None else parity.verdict
    return {
        "code": printable(preview.code),
        "verdict": reword_advice(printable(verdict)),
        "tone": "warning" if parity is None else tone_of(parity),
        "notes": [reword_advice(printable(note)) for note in preview.notes],
    }
