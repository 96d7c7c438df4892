"""What is wrong with a folder, a recipe or an argument is named at once."""

import itertools
import json
import re
from pathlib import Path

import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.bundle.folders import FORMAT_1, LFS_POINTER, contents, copy_of, edit_json, folder_of, kept

pytestmark = pytest.mark.quick

HARMS = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "pointer": lambda file: file.write_bytes(LFS_POINTER),
}


def swap(one, other):
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second)
    other.write_bytes(first)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["encoder_decoder", "search_operator"])
def test_each_damaged_file_is_named(name, harm, tmp_path):
    for file in sorted(copy_of(name, tmp_path).iterdir()):
        # Any text is a template, so only its absence shows.
        if file.suffix == ".jinja" and harm not in ("missing", "pointer"):
            continue
        content = file.read_bytes()
        HARMS[harm](file)
        with pytest.raises(nb.Error, match=re.escape(file.name) + ".*Git LFS" * (harm == "pointer")):
            nb.load(file.parent)
        file.write_bytes(content)


def test_any_two_files_that_traded_places(tmp_path):
    folder = copy_of("encoder_decoder", tmp_path)
    for one, other in itertools.combinations(sorted(folder.iterdir()), 2):
        swap(one, other)
        with pytest.raises(nb.Error, match=f"{one.name}|{other.name}"):
            nb.load(folder)
        swap(one, other)


@pytest.mark.parametrize(("name", "donor"), [("decoder", "forward"), ("shared_cache", "decoder"), ("loop", "decoder")])
def test_a_graph_of_another_save(name, donor, tmp_path):
    folder = copy_of(name, tmp_path)
    (folder / "model.onnx").write_bytes((folder_of(donor) / "model.onnx").read_bytes())
    with pytest.raises(nb.Error, match=r"weights-\w+\.data is missing"):
        nb.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": True}, "has the format True"),
        ({"parts": 3}, "damaged at parts"),
        ({"parts": {}}, "lists no graph"),
        ({"parts": {"decoder": {"file": "model.onnx", "ports": {"x": {"role": "mask"}}}}}, "no port 'x'"),
        ({"parts": {"decoder": {"file": "model.onnx", "ports": {"x": {"role": "new"}}}}}, "ports.x.role"),
        ({"search": {"step": {"surgery": "generation_loop"}}}, "lacks the graphs"),
    ],
)
def test_an_edited_manifest(changes, message, tmp_path):
    edit_json(copy_of("decoder", tmp_path) / "nbtools.json", **changes)
    with pytest.raises(nb.Error, match=message):
        nb.load(tmp_path / "decoder")


def test_a_folder_of_another_tool_offers_its_files(tmp_path):
    (copy_of("decoder", tmp_path) / "nbtools.json").unlink()
    with pytest.raises(nb.Error, match=r"Load one of its files instead: model\.onnx"):
        nb.load(tmp_path / "decoder")


RECIPE = '{\n"format": 1,\n"steps": [\n{"surgery": "expose", "parameters": {"name": "pré"}}\n]\n}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_recipe_as_editors_save_it_reads_the_same(encoding, newline, tmp_path):
    (tmp_path / "r.json").write_text(RECIPE, encoding, newline=newline)
    assert list(map(str, kept("decoder").recipe.load(tmp_path / "r.json").steps)) == ["expose(name='pré')"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}}\n", "}},\n", r"line [45].*trailing commas"),
        ('"steps"', '// mine\n"steps"', r"line 3.*// mine.*no comments"),
        ('"expose"', "“expose”", r"line 4.*“expose”.*straight double quotes"),
        ('"expose"', "'expose'", r"line 4.*straight double quotes"),
        ('"pré"', "True", r"line 4.*true, false and null"),
        (": 1", ":\N{NO-BREAK SPACE}1", r"line 2.*\\xa0"),
        ("]\n}", "]", "ends too soon"),
        ('"pré"', '"a", "name": "b"', "'name' is there twice"),
        ('"format": 1,', "", 'starts with {"format": 2'),
        (": 1", ': "1"', "format '1'.*plain whole number"),
        ('"steps"', '"step"', "at step: no such key"),
        ('"parameters"', '"params"', r"steps\.0\.params: no such key"),
        ('"expose"', '"expos"', "Did you mean 'expose'"),
        ('"name"', '"nam"', "Did you mean 'name'"),
        ('"pré"', "3", "name=3"),
        ('"pré"', "NaN", "expose cannot take"),
        ('"pré"', "[" * 100_000, "cannot be read as JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistyped_recipe_names_its_fault(old, new, message, tmp_path):
    (tmp_path / "r.json").write_text(RECIPE.replace(old, new), "utf-8")
    session = kept("decoder")
    with pytest.raises(nb.Error, match=message):
        session.replay(tmp_path / "r.json")
    assert not session.history


def test_a_recipe_in_a_legacy_encoding_asks_for_utf_8(tmp_path):
    (tmp_path / "r.json").write_text(RECIPE, "cp1252")
    with pytest.raises(nb.Error, match="save it as UTF-8"):
        kept("decoder").replay(tmp_path / "r.json")


def test_a_recipe_is_saved_and_read_back(tmp_path):
    session = kept("static_cache")
    session.recipe.save(tmp_path / "new/r.json")
    assert session.recipe.load(tmp_path / "new/r.json") == session.recipe
    assert json.loads(contents(tmp_path)["new/r.json"])["steps"][1]["parameters"] == {"slots": 2, "max_length": 12}
    with pytest.raises(nb.Error, match="Choose a file"):
        session.recipe.save(tmp_path / "new")


CALLS = {
    "load": lambda session, given: nb.load(given),
    "diff": lambda session, given: nb.diff(session, given),
    "view": lambda session, given: nb.view(given),
    "save": lambda session, given: session.save(given),
    "replay": lambda session, given: session.replay(given),
    "recipe.save": lambda session, given: session.recipe.save(given),
}


@pytest.mark.parametrize("call", CALLS)
def test_what_is_no_path(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = kept("decoder")
    for given in (None, 3, "", " ", b"model.onnx", "a\0b", "n" * 300, "~nobody at all/x", [Path()], {}, S.simplify()):
        with pytest.raises(nb.Error, match=r"Expected .* but got|cannot be used as a path"):
            CALLS[call](session, given)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: nb.load("distilgpt2"), "does not exist.*nb.export"),
        (lambda s: nb.load(s), "but got Session"),
        (lambda s: nb.load(FORMAT_1 / "nbtools.json"), "looks like JSON"),
        (lambda s: nb.diff(s.preview(S.simplify()), s), r"but got Step.*\.diff"),
        (lambda s: s.replay(FORMAT_1.parent), "no file .*recipe.json"),
        (lambda s: s.replay(FORMAT_1 / "model.onnx"), "cannot be read as JSON"),
        (lambda s: s.replay(FORMAT_1 / "config.json"), "is no recipe"),
        (lambda s: s.view("transformer.h.0.atn"), "Did you mean 'transformer.h.0.attn'"),
        (lambda s: s.view(0), "module must be a name"),
        (lambda s: s.view(["transformer.h.0"]), "module must be a name"),
        (lambda s: s.view(node=s.bundle["decoder"].graph[0]), "node must be a name"),
        (lambda s: s.view(part=["decoder"]), "part must be a name"),
        (lambda s: s.view(part="decodr"), "Did you mean 'decoder'"),
        (lambda s: s.view().search(["lm_head"]), "a name as text"),
        (lambda s: s.view("lm_head", node="logits"), "Leave one out"),
        (lambda s: s.bundle[["decoder"]], "Unknown part"),
        (lambda s: s.preview(S.fuse_norms()).view().pick(0.0), "no entry"),
    ],
)
def test_a_wrong_argument(call, message):
    with pytest.raises(nb.Error, match=message):
        call(kept("decoder"))
