import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from jupyterlab.labapp import LabApp

from nbtools.cli import main, notebooks
from nbtools.cli.notebooks import FIRST

SHIPPED = Path(__file__).parents[1] / "notebooks"


@pytest.fixture
def lab(tmp_path, monkeypatch, capsys):
    """Runs the command on a release of three notebooks. Gives what it printed, and the arguments that Jupyter got."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(notebooks, "_PLACES", [tmp_path / "release"])
    release("old", FIRST, "a.ipynb", "b.ipynb")

    def run(*arguments):
        launched = []
        monkeypatch.setattr(LabApp, "launch_instance", launched.extend)
        assert main(["lab", *arguments]) == (0 if launched else 1)
        return "".join(capsys.readouterr()), launched

    return run


def release(text, *names):
    Path("release").mkdir(exist_ok=True)
    for name in names:
        Path("release", name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in Path(folder).glob("*.ipynb")}


def test_a_second_run_keeps_edits_and_brings_back_what_was_deleted(lab):
    assert lab()[0] == "Copied 3 notebooks to nbtools-notebooks.\n"
    assert lab()[0] == ""
    Path("nbtools-notebooks/a.ipynb").write_text("mine")
    Path("nbtools-notebooks/b.ipynb").unlink()
    assert lab()[0] == "Copied 1 notebook to nbtools-notebooks.\n"
    assert contents("nbtools-notebooks") == {FIRST: "old", "a.ipynb": "mine", "b.ipynb": "old"}


def test_an_upgrade_renews_only_what_is_untouched(lab):
    lab("x")
    Path("x/a.ipynb").write_text("mine")
    release("new", "a.ipynb", "b.ipynb", "c.ipynb")
    assert "Kept your own a.ipynb. " in lab("x")[0]
    assert contents("x") == {FIRST: "old", "a.ipynb": "mine", "b.ipynb": "new", "c.ipynb": "new"}


@pytest.mark.parametrize("ledger", ["", "[1]", "{}", "null"])
def test_with_no_record_of_a_file_it_is_the_users(lab, ledger):
    lab("x")
    Path("x/.nbtools-notebooks.json").write_text(ledger)
    release("new", "a.ipynb")
    assert "Kept your own a.ipynb. " in lab("x")[0]
    assert contents("x")["a.ipynb"] == "old"


def test_links_and_folders_of_the_same_name_stay(lab):
    Path("x/a.ipynb").mkdir(parents=True)
    Path("x/b.ipynb").symlink_to("unmounted")
    assert "Kept your own a.ipynb, b.ipynb. " in lab("x")[0]
    assert Path("x/b.ipynb").is_symlink()


def test_the_shipped_folder_itself_opens_unchanged(lab):
    assert lab("release")[0] == ""
    assert len(os.listdir("release")) == 3  # noqa: PTH208


@pytest.mark.parametrize("user", [0, 1000])
def test_flags_go_on_to_jupyter(lab, monkeypatch, user):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    flags = ["--port", "9000", "--no-browser", "--LabApp.default_url=/doc"]
    assert lab(*flags)[1] == [str(Path("nbtools-notebooks").resolve()), *["--allow-root"] * (user == 0), *flags]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["release/a.ipynb"], "release/a.ipynb is not a folder"),
        (["release/a.ipynb/x"], "release/a.ipynb is not a folder"),
        ([""], "Expected the path of a folder"),
        (["--no-browser", "x"], "name it first"),
        (["--port", "9000", "x"], "name it first"),
    ],
)
def test_bad_input_copies_and_starts_nothing(lab, arguments, message):
    said, launched = lab(*arguments)
    assert message in said
    assert (launched, [path.name for path in Path().iterdir()]) == ([], ["release"])


def test_a_real_server_opens_the_first_notebook_with_this_environments_kernel(tmp_path):
    foreign = tmp_path / "data" / "kernels" / "python3" / "kernel.json"
    foreign.parent.mkdir(parents=True)
    foreign.write_text(json.dumps({"argv": ["/another/python"], "display_name": "Another", "language": "python"}))
    own = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind.lower()) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = {**os.environ, **own, "JUPYTER_PATH": str(tmp_path / "data"), "JUPYTER_PREFER_ENV_PATH": "0"}
    flags = ["--no-browser", "--ip", "127.0.0.1", "--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "nbtools", "lab", "mes carnets à moi", *flags]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL) as server:
        try:
            while not (pages := list(tmp_path.glob("runtime/*-open.html"))):
                assert server.poll() is None
                time.sleep(0.1)
            info = json.loads(pages[0].with_name(f"jpserver-{server.pid}.json").read_text())

            def get(path):
                return build_opener(ProxyHandler({})).open(f"{info['url']}{path}?token={info['token']}", timeout=90)

            assert f"/lab/tree/{FIRST}" in get("").url
            assert json.load(get(f"api/contents/{FIRST}"))["size"] == (SHIPPED / FIRST).stat().st_size
            assert json.load(get("api/kernelspecs"))["kernelspecs"]["python3"]["spec"]["argv"][0] == "python"
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    assert info["root_dir"] == str((tmp_path / "mes carnets à moi").resolve())
