from html import unescape
from pathlib import Path

import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.widgets.files import define_scale, silu_file

pytestmark = pytest.mark.quick

PLOT = 'alt="The parity plot"'
PANES = '<div class="nbtools-offline">'


@pytest.fixture
def session(tmp_path):
    return nb.load(silu_file(tmp_path / "toy.onnx", module="<i>act"))


def test_it_has_each_step_their_sum_the_graph_and_parity(session, tmp_path):
    for surgery in (S.fuse_activations(), S.fuse_norms(), define_scale()(2)):
        session.apply(surgery)
    page = session.report(tmp_path / "new" / "folder" / "report.html").read_text()
    for words in (
        "Step 1. fuse_activations()",
        "Sigmoid, Mul -> QuickGelu",
        "No differences",
        "Step 3. scale",
        "Broken",
    ):
        assert words in unescape(page)
    assert (page.count(PANES), page.count(PLOT)) == (4, 1)
    assert "&lt;i&gt;act" in page
    assert "<i>act" not in page
    assert str(tmp_path) not in page


@pytest.mark.parametrize(("options", "why"), [({}, "nothing to compare"), ({"parity": False}, "asked to skip it")])
def test_without_parity_it_says_why(session, tmp_path, options, why):
    page = session.report(tmp_path / "report.html", **options).read_text()
    assert why in page
    assert (page.count(PANES), page.count(PLOT)) == (1, 0)


def test_a_reference_is_used_and_a_bad_one_leaves_an_earlier_report(session, tmp_path):
    file = session.report(tmp_path / "report.html", reference=tmp_path / "toy.onnx")
    with pytest.raises(nb.Error, match=r"absent\.onnx"):
        session.report(file, reference=tmp_path / "absent.onnx")
    assert "Matches the reference" in file.read_text()


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (None, {}, "Expected the path"),
        ("", {}, "Expected the path"),
        (".", {}, "it is a folder"),
        ("toy.onnx", {}, r"ends in \.html"),
        ("report.pdf", {}, r"ends in \.html"),
        ("toy.onnx/report.html", {}, "folder that you can write to"),
        ("x" * 300 + ".html", {}, "its length"),
        ("report.html", {"parity": "no"}, "True or False, not a str"),
        ("report.html", {"parity": False, "reference": "toy.onnx"}, "Leave out one"),
        ("report.html", {"reference": 3}, "int"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_named_and_nothing_is_written(session, tmp_path, monkeypatch, file, options, message):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(nb.Error, match=message):
        session.report(file, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_full_disk_leaves_the_earlier_report(session, tmp_path, monkeypatch):
    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError("No space left on device")

    file = session.report(tmp_path / "out" / "report.html")
    earlier = file.read_bytes()
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(nb.Error, match="No space left"):
        session.report(file)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], earlier)
