"""A real Jupyter server on a free loopback port, and notebooks in it that Chromium opens and runs."""

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect, sync_playwright

REPOSITORY = Path(__file__).parents[2]
TIMEOUT_MS = 90_000  # Only a failing test waits this long.
BASE_URL = "/user/someone/"
LAPTOP = {"width": 1366, "height": 900}
QUIET_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Voilà's page links to a stylesheet on a CDN. The tests see such a request, and it never leaves the machine.
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
_PANEL = "jupyterapp.shell.currentWidget"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@contextmanager
def chromium():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=[*QUIET_FLAGS, LOOPBACK_ONLY])
        yield browser
        browser.close()


class Tab:
    """A browser tab that records the requests it makes and the errors it throws."""

    def __init__(self, browser, **options):
        self.context = browser.new_context(**{"viewport": LAPTOP, **options})
        self.context.set_default_timeout(TIMEOUT_MS)
        self.page = self.context.new_page()
        self.requests, self.errors = [], []
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.page.on("websocket", lambda websocket: self.requests.append(websocket.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))

    @property
    def hosts(self):
        """Each `host:port` that was asked for anything."""
        return {urlsplit(url).netloc for url in self.requests} - {""}

    def take_errors(self):
        """The errors thrown so far, which then do not count against the next test."""
        errors, self.errors = self.errors, []
        return errors

    def set_clock_ahead(self, days):
        """In every frame of the pages that are opened from now on. Playwright's own clock also takes over timers."""
        self.context.add_init_script(f"""{{
            const now = Date.now;
            const later = () => now() + {days} * 864e5;
            const construct = (Real, args, kind) => Reflect.construct(Real, args.length ? args : [later()], kind);
            globalThis.Date = new Proxy(Object.assign(Date, {{ now: later }}), {{ construct }});
        }}""")

    def close(self):
        self.context.close()


class Notebook(Tab):
    """An open notebook. `page` is Playwright's, for everything that is done with the mouse."""

    def open(self, lab, cells, *, in_notebook_7=False):
        self.lab, self.path = lab, lab.write_notebook(cells)
        route = "notebooks" if in_notebook_7 else f"lab/workspaces/{self.path.stem}/tree"
        self.page.goto(f"{lab.url}{route}/{self.path.name}?token={lab.token}")
        self._wait_for_kernel()
        return self

    def _wait_for_kernel(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def reload(self):
        """Save, and load the page again."""
        self.command("docmanager:save")
        self.page.reload()
        self._wait_for_kernel()

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }", [name, arguments]
        )

    def run(self, index, *, may_fail=False):
        """Run a cell to its end, scroll to its output and return the output's locator."""
        self.page.evaluate(f"{_PANEL}.content.activeCellIndex = {index}; {_PANEL}.content.deselectAll()")
        self.command("notebook:run-cell")
        outputs = self.page.evaluate(f"{_PANEL}.content.model.cells.get({index}).outputs.toJSON()")
        for output in outputs:
            assert may_fail or output["output_type"] != "error", "\n".join(output["traceback"])
        self.page.evaluate(f"{_PANEL}.content.scrollToItem({index}, 'start')")
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"] .jp-OutputArea')

    def evaluate(self, expression, after=""):
        """The value of a Python expression, which has to fit JSON, once the statements `after` have run."""
        request = {"code": after, "user_expressions": {"value": f"__import__('json').dumps({expression})"}}
        send = f"async request => (await {_PANEL}.sessionContext.session.kernel.requestExecute(request).done).content"
        reply = self.page.evaluate(send, request)
        answer = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert answer["status"] == "ok", f"{answer['ename']}: {answer['evalue']}"
        return json.loads(ast.literal_eval(answer["data"]["text/plain"]))

    def cell_count(self):
        return self.page.evaluate(f"{_PANEL}.content.model.cells.length")

    def resize(self, width, *, file_browser=False):
        """Set the window's width, and open or close the file browser."""
        self.page.set_viewport_size({**self.page.viewport_size, "width": width})
        self.page.evaluate(f"jupyterapp.shell.{'activateById(`filebrowser`)' if file_browser else 'collapseLeft()'}")

    def set_theme(self, name):
        """`name` is "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def close(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.shutdown()")
        super().close()


class Lab:
    """The server of JupyterLab, Notebook 7 and Voilà, behind a base URL as on JupyterHub.

    It reads none of the user's own Jupyter settings, and its kernels can import from `tests`.
    """

    def __init__(self, folder):
        self.folder, self.token = folder, secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}{BASE_URL}"

    def write_notebook(self, cells):
        path = self.folder / f"{secrets.token_hex(4)}.ipynb"
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        cells = list(map(nbformat.v4.new_code_cell, cells))
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
        return path

    def __enter__(self):
        for plugin, settings in SETTINGS.items():
            file = self.folder / "settings" / f"{plugin}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings))
        with (self.folder / "lab.log").open("w") as log:
            self._server = subprocess.Popen(self._command(), env=self._environment(), stdout=log, stderr=log)
        try:
            self._wait_for_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._server.terminate()
        self._server.wait(60)

    def _command(self):
        return [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--expose-app-in-browser"),
            *("--ip=127.0.0.1", f"--port={self.port}", "--ServerApp.port_retries=0"),
            *(f"--ServerApp.root_dir={self.folder}", f"--IdentityProvider.token={self.token}"),
            *(f"--ServerApp.base_url={BASE_URL}", "--JupyterNotebookApp.expose_app_in_browser=True"),
            "--LabApp.extension_manager=readonly",  # The default one asks PyPI for a list.
        ]

    def _environment(self):
        own = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        folders = {name: str(self.folder / folder) for name, folder in own.items()}
        return {**os.environ, **folders, "PYTHONPATH": str(REPOSITORY)}

    def _wait_for_port(self):
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while self._server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"JupyterLab did not start:\n{(self.folder / 'lab.log').read_text()}")


def pane(output, index=0):
    """The inside of a Netron pane under the locator `output`, once it has drawn."""
    frame = output.locator("iframe").nth(index).content_frame
    expect(frame.locator("html")).to_have_attribute("data-drawn", "true")
    return frame


def box(frame, name):
    """The title of a node or a fold, which is what a user clicks."""
    return frame.locator(f"[data-box={json.dumps(name, ensure_ascii=False)}] > .node-item-type")
