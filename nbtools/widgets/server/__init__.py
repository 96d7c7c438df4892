"""Serve one widget as a page of its own, for `nbtools view` and `nbtools workbench`.

There is no kernel and no notebook. The widget lives in this process, so a reload of the page loses nothing, and the
browser can send only the widget's own messages. `channel` carries those, and page.js stands in for Jupyter's front end.
"""

from __future__ import annotations

import asyncio
import secrets
import signal
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler
from tornado.websocket import WebSocketHandler

from nbtools.base.display import Interactive
from nbtools.base.errors import explain_errors
from nbtools.render.page import printable
from nbtools.widgets.jobs import KERNEL_LOCK
from nbtools.widgets.server.channel import Channel

_HERE = Path(__file__).parent
_ADDRESS = "127.0.0.1"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def serve(create: Callable[[], Interactive], title: str, port: int, opens_browser: bool) -> None:
    """Serve what `create` returns on the loopback address, behind a random token, until Ctrl-C.

    Args:
        create: Makes the view or the workbench. It is called here, as a widget opens its channel when it is made.
        title: The title of the page.
        port: The port, or 0 for any that is free.
        opens_browser: Whether to open the page in the user's browser.
    """
    with explain_errors(f"Cannot listen on port {port}", "Name another with --port, or leave that out for a free one."):
        (listener,) = bind_sockets(port, _ADDRESS)
    with listener:
        asyncio.run(_serve_until_stopped(create, title, listener, opens_browser))


async def _serve_until_stopped(
    create: Callable[[], Interactive], title: str, listener: socket.socket, opens_browser: bool
) -> None:
    channel, token = Channel(), secrets.token_hex(24)
    with channel.carrying_widgets():
        shown = create()
        page = Template((_HERE / "page.html").read_text(encoding="utf-8")).substitute(
            title=escape(printable(title)),
            widget=shown.widget.model_id,
            script=(_HERE / "page.js").read_text(encoding="utf-8"),
        )
        application = Application(
            [("/", _PageHandler), ("/channel", _ChannelHandler)],
            page=page,
            token=token,
            channel=channel,
            log_function=lambda _: None,
        )
        server = HTTPServer(application)
        server.add_socket(listener)
        url = f"http://{_ADDRESS}:{listener.getsockname()[1]}/?token={token}"
        with _catching_stop_signals() as stopped, TemporaryDirectory(prefix="nbtools-") as folder:
            print(f"Serving at {url}\nPress Ctrl-C to stop.", flush=True)
            if opens_browser:
                _open_browser(url, Path(folder))
            await stopped.wait()
        server.stop()
        await channel.disconnect()
        getattr(shown, "close", shown.widget.close)()
    _wait_for_work()


@contextmanager
def _catching_stop_signals() -> Iterator[asyncio.Event]:
    """Set an event on Ctrl-C, on `kill`, and when the terminal closes. Under `nohup`, the last stays ignored."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    caught = [each for each in _STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, lambda *_: loop.call_soon_threadsafe(stopped.set)) for each in caught}
    try:
        yield stopped
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def _open_browser(url: str, folder: Path) -> None:
    """Open `url` through a private file, as Jupyter does: other users can read the browser's command line."""
    file = folder / "open.html"
    file.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}"><a href="{url}">nbtools</a>')
    # For a browser in the terminal, this returns only when that has ended.
    threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()


def _wait_for_work() -> None:
    """Let cancelled work reach its next safe point, so that a save is whole or absent and no temporary file stays."""
    notices = iter(["Waiting for the widget's work to stop. Press Ctrl-C again to leave at once.\n"])
    with KERNEL_LOCK.hold(lambda: print(next(notices, ""), end="", file=sys.stderr), cancel=lambda: None):
        pass


class _TokenHandler(RequestHandler):
    """Refuses a request without the token. There is no cookie, since every port of a host would get it."""

    def prepare(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Referrer-Policy", "no-referrer")
        if not secrets.compare_digest(self.get_query_argument("token", "").encode(), self.settings["token"].encode()):
            self.set_status(403)
            self.finish("Open the whole address that nbtools printed in the terminal, with its token.")


class _PageHandler(_TokenHandler):
    def get(self) -> None:
        self.finish(self.settings["page"])


class _ChannelHandler(_TokenHandler, WebSocketHandler):
    """One open page. Tornado also refuses a connection from a page of another origin."""

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        self.settings["channel"].add_page(self)

    def on_message(self, message: str | bytes) -> None:
        self.settings["channel"].receive(message)

    def on_close(self) -> None:
        self.settings["channel"].remove_page(self)
