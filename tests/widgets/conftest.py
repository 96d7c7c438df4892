import pytest

import nbtools as nb
from tests.widgets.files import silu_file
from tests.widgets.mouse import Mouse


@pytest.fixture
def session(tmp_path, monkeypatch):
    """A session on `toy.onnx`, which lies in the current folder."""
    monkeypatch.chdir(tmp_path)
    return nb.load(silu_file(tmp_path / "toy.onnx"))


@pytest.fixture
def mouse_on():
    controls = []

    def mouse_on_(control):
        controls.append(control)
        return Mouse(control)

    yield mouse_on_
    for control in controls:
        control.close()
