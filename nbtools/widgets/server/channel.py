"""Carry the widgets' messages to and from the open pages, in place of a kernel's comms."""

from __future__ import annotations

import asyncio
import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from operator import getitem
from typing import Any

import comm
from tornado.websocket import WebSocketClosedError, WebSocketHandler

_CLOSE_SECONDS = 1


class Channel:
    """Sends each widget's changes to every page, and keeps its latest state for the pages that open later.

    A message to a page has the widget's `id`, and either some of its `state`, each trait as JSON text, or the `content`
    and `buffers` of a custom message. An empty one says that the page has all the state so far.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pages: set[WebSocketHandler] = set()
        self._states: dict[str, dict[str, str]] = {}

    @contextmanager
    def carrying_widgets(self) -> Iterator[None]:
        """Connect the widgets that are made in the block. Replacing `create_comm` is how a kernel does that too."""
        before, comm.create_comm = comm.create_comm, partial(_Comm, self)
        try:
            yield
        finally:
            comm.create_comm = before

    def add_page(self, page: WebSocketHandler) -> None:
        self._pages.add(page)
        for message in (*({"id": widget, "state": state} for widget, state in self._states.items()), {}):
            _write(page, json.dumps(message))

    def remove_page(self, page: WebSocketHandler) -> None:
        self._pages.discard(page)

    async def disconnect(self) -> None:
        """Close every page's connection, so that it says at once that the command has ended."""
        for page in list(self._pages):
            page.close()
        deadline = self._loop.time() + _CLOSE_SECONDS
        while self._pages and self._loop.time() < deadline:
            await asyncio.sleep(0.02)

    def receive(self, text: str | bytes) -> None:
        """Hand a page's message to its widget."""
        message = json.loads(text)
        if message["id"] in self._states and (target := comm.get_comm_manager().get_comm(message["id"])):
            buffers = [memoryview(b64decode(each)) for each in message["buffers"]]
            target.handle_msg({"content": {"data": message["data"]}, "buffers": buffers})

    def publish(self, widget: str, data: dict[str, Any], buffers: list[bytes]) -> None:
        """Send a message of the widget protocol. Any thread may call this, and the messages keep their order."""
        encoded = [b64encode(each).decode() for each in buffers]
        if "state" in data:
            for (*path, last), text in zip(data["buffer_paths"], encoded, strict=True):
                reduce(getitem, path, data["state"])[last] = {"$bytes": text}
            message: dict[str, Any] = {"state": {name: json.dumps(value) for name, value in data["state"].items()}}
        else:
            message = {"content": data["content"], "buffers": encoded}
        with suppress(RuntimeError):  # The loop has closed, and cancelled work reports its end.
            self._loop.call_soon_threadsafe(self._broadcast, {"id": widget, **message})

    def forget(self, widget: str) -> None:
        """Drop the state of a widget that was closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._states.pop, widget, None)

    def _broadcast(self, message: dict[str, Any]) -> None:
        if "state" in message:
            self._states.setdefault(message["id"], {}).update(message["state"])
        text = json.dumps(message)
        for page in self._pages:
            _write(page, text)


def _write(page: WebSocketHandler, text: str) -> None:
    """Write to a page that may be closing. Nobody waits for the result, so a late failure is taken here."""
    with suppress(WebSocketClosedError):
        page.write_message(text).add_done_callback(lambda sent: sent.cancelled() or sent.exception())


class _Comm(comm.base_comm.BaseComm):
    """The comm of one widget."""

    def __init__(self, channel: Channel, **options: Any) -> None:
        self._channel = channel
        super().__init__(**options)

    def publish_msg(self, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
        if msg_type == "comm_close":
            self._channel.forget(self.comm_id)
        else:
            self._channel.publish(self.comm_id, data, buffers or [])
