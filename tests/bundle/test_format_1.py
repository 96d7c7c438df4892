"""Folders that the first release saved. Every later one has to open them whole, so never save them anew.

`expected.json` has each recipe, and what PyTorch gave for the text "Hi". `generated.json` has the graphs and recipe of
the other folders, and what the first release generated from them for the test cases in `generated.py`.
"""

import json
import re

import numpy as np
import pytest
from pydantic import TypeAdapter

import nbtools as nb
from nbtools.bundle.storage.manifest import Manifest
from tests.bundle.folders import FORMAT_1, KINDS, copy_of, edit_json, folder_of, is_same_model, kept
from tests.bundle.generated import CASES, generate_summary

pytestmark = pytest.mark.quick

EXPECTED = json.loads((KINDS / "expected.json").read_text())
GENERATED = json.loads((KINDS / "generated.json").read_text())


def assert_as_pytorch(session, name):
    expected = EXPECTED[name]["outputs"]
    if "sequences" in expected:
        assert session.generate("Hi", max_new_tokens=4).sequences.tolist() == expected["sequences"]
        return
    found = session.run(**session.processor("Hi", return_tensors="np"))
    assert list(found) == list(expected)
    for output, values in expected.items():
        np.testing.assert_allclose(found[output], values, atol=1e-5)


def assert_as_the_first_release(session, name):
    assert list(session.bundle) == GENERATED[name]["graphs"]
    assert CASES[name].keys() == GENERATED[name]["cases"].keys()
    for case, arguments in CASES[name].items():
        found, expected = generate_summary(session, arguments), GENERATED[name]["cases"][case]
        assert found["exact"] == expected["exact"], case
        assert found["close"].keys() == expected["close"].keys(), case
        for field, values in expected["close"].items():
            np.testing.assert_allclose(found["close"][field], values, atol=2e-5, err_msg=f"{case}: {field}")


def leaves(node, path=()):
    if not isinstance(node, dict):
        return {(path, json.dumps(node))}
    return {leaf for key, value in node.items() for leaf in leaves(value, (*path, key))}


def words_of_the_manifest():
    """Each key as `Record.key`, and each value of those that have a fixed choice."""
    schema = TypeAdapter(Manifest).json_schema()
    words = set()
    for name, record in {"Manifest": schema, **schema["$defs"]}.items():
        words |= {f"{name}.{choice}" for choice in record.get("enum", ())}
        for key, field in record.get("properties", {}).items():
            choices = [choice for form in field.get("anyOf", [field]) for choice in form.get("enum", ())]
            words |= {f"{name}.{word}" for word in (key, *choices)}
    return words


def test_every_kept_folder_has_expected_outputs():
    assert {"decoder", *(each.name for each in KINDS.iterdir() if each.is_dir())} == {*EXPECTED, *GENERATED}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_and_runs(name):
    session = kept(name)
    assert (session.history, list(map(str, session.recipe.steps))) == ([], EXPECTED[name]["recipe"])
    assert_as_pytorch(session, name)


@pytest.mark.parametrize("name", GENERATED)
def test_it_generates_what_the_first_release_did_also_after_another_save(name, tmp_path):
    session = kept(name)
    assert (session.history, list(map(str, session.recipe.steps))) == ([], GENERATED[name]["recipe"])
    assert_as_the_first_release(session, name)
    assert_as_the_first_release(nb.load(session.save(tmp_path)), name)


@pytest.mark.parametrize("name", ["speech", "music", "whisper", "merged_decoder"])
def test_it_generates_the_same_when_optimized(name):
    session = kept(name)
    assert session.optimize()
    assert_as_the_first_release(session, name)


@pytest.mark.parametrize("name", [*EXPECTED, *GENERATED])
def test_nothing_of_it_is_lost_by_saving_it_again(name, tmp_path):
    session = kept(name)
    assert is_same_model(session.save(tmp_path), session)
    old, new = (json.loads((folder / "nbtools.json").read_bytes()) for folder in (folder_of(name), tmp_path))
    assert {path[0] for path, _ in leaves(old) - leaves(new)} <= {"format", "data", "checksums"}


@pytest.mark.parametrize("name", ["static_cache", "shared_cache", "loop", "search_operator"])
def test_its_recipe_replays(name):
    session = kept("decoder")
    assert len(session.replay(folder_of(name))) == len(EXPECTED[name]["recipe"])
    assert_as_pytorch(session, name)


@pytest.mark.parametrize("name", ["encoder_decoder", "forward", "loop", "search_operator"])
def test_it_still_takes_a_surgery(name):
    session = kept(name)
    assert session.apply(nb.surgery.fuse_norms()).matched
    assert_as_pytorch(session, name)


def test_no_word_of_the_format_is_dropped_and_each_is_documented():
    words = words_of_the_manifest()
    assert set((KINDS / "words.txt").read_text().split()) <= words
    documented = set(re.findall(r"`(\w+)`", (FORMAT_1.parents[2] / "docs/formats.md").read_text()))
    assert {word.partition(".")[2] for word in words} <= documented


@pytest.mark.parametrize(("file", "latest"), [("nbtools.json", 1), ("recipe.json", 2)])
def test_a_newer_format_is_refused_whatever_it_holds(file, latest, tmp_path):
    folder = copy_of("decoder", tmp_path)
    edit_json(folder / file, format=latest + 1, parts="anything", steps="anything")
    with pytest.raises(nb.Error, match=rf"{file} has format {latest + 1}.*up to format {latest}\. Upgrade nbtools"):
        nb.load(folder)
