import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle import transaction
from tests.models import exported

FORMAT_1 = Path(__file__).parent / "format_1"
PROMPT = {"input_ids": [[5, 6, 7]]}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same_model(folder, session):
    loaded = nb.load(folder)
    assert not nb.diff(session, loaded)
    assert (loaded.recipe, loaded.bundle.assets, loaded.bundle.ports) == (
        session.recipe,
        session.bundle.assets,
        session.bundle.ports,
    )


def test_a_folder_of_format_1_still_opens_whole():
    session = nb.load(FORMAT_1)
    assert (session.history, list(map(str, session.recipe.steps))) == ([], ["fuse_activations()"])
    assert session.generate("Hi", max_new_tokens=4).sequences.tolist() == [[42, 75, 60, 194, 232, 11]]
    assert session.record.patches[0].name == "grouped_heads"


def test_saving_again_and_moving_changes_nothing(tmp_path):
    _, session = exported("llama")
    sizes = [sorted(map(len, contents(session.save(tmp_path / "a")).values())) for _ in range(3)]
    assert sizes[0] == sizes[1] == sizes[2]
    moved = (tmp_path / "a").rename(tmp_path / "modèle déplacé")
    assert_same_model(moved, session)
    assert nb.load(moved).generate("Hi").text == session.generate("Hi").text
    assert onnxruntime.InferenceSession(moved / "model.onnx").get_outputs()[0].name == "logits"


def test_it_holds_the_configs_and_no_path_of_this_machine(tmp_path):
    files = contents(exported("gpt2")[1].save(tmp_path))
    assert {"nbtools.json", "recipe.json", "config.json", "generation_config.json", "tokenizer.json"} <= set(files)
    assert not [
        name for name, content in files.items() if str(Path.cwd()).encode() in content or b"-packages" in content
    ]


def test_saving_over_its_own_folder_keeps_undo_and_the_recipe(tmp_path):
    _, first = exported("gpt2")
    first.apply(S.fuse_activations())
    session = nb.load(first.save(tmp_path))
    (old_data,) = tmp_path.glob("*.data")
    session.apply(S.last_token_logits())
    session.save(tmp_path)
    assert [step.surgery for step in nb.load(tmp_path).recipe.steps] == ["fuse_activations", "last_token_logits"]
    assert not old_data.exists()
    session.undo()
    np.testing.assert_array_equal(session.run(**PROMPT)["logits"], first.run(**PROMPT)["logits"])


def test_other_files_are_neither_removed_nor_overwritten(tmp_path):
    _, session = exported("gpt2")
    (tmp_path / "notes.data").write_text("mine")
    (tmp_path / "config.json").write_text("mine too")
    with pytest.raises(nb.Error, match=r"would overwrite config\.json"):
        session.save(tmp_path)
    assert contents(tmp_path) == {"notes.data": b"mine", "config.json": b"mine too"}
    (tmp_path / "config.json").unlink()
    session.save(tmp_path)
    session.save(tmp_path)
    assert (tmp_path / "notes.data").read_text() == "mine"


def test_a_full_disk_leaves_the_earlier_save_untouched(tmp_path, monkeypatch):
    before = contents(exported("gpt2")[1].save(tmp_path))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nb.Error, match="No space left"):
        exported("llama")[1].save(tmp_path)
    assert contents(tmp_path) == before


def test_a_kill_at_any_moment_leaves_one_whole_save(tmp_path, monkeypatch):
    """A copy of the folder after each rename is what a kill at that moment would leave."""
    (_, earlier), (_, later) = exported("gpt2"), exported("llama")
    later.optimize()
    folder, numbers, move = earlier.save(tmp_path / "live"), itertools.count(), transaction._move
    moments = []

    def move_and_copy(source, target):
        move(source, target)
        moments.append(shutil.copytree(folder, tmp_path / str(next(numbers))))

    with monkeypatch.context() as patched:
        patched.setattr(transaction, "_move", move_and_copy)
        later.save(folder)
    assert len(moments) > 10
    for moment in moments:
        assert_same_model(moment, later if moment is moments[-1] else earlier)
        later.save(moment)
        assert sorted(map(len, contents(moment).values())) == sorted(map(len, contents(folder).values()))


def test_an_interrupt_during_the_swap_takes_the_save_back(tmp_path, monkeypatch):
    before, calls, move = contents(exported("gpt2")[1].save(tmp_path)), itertools.count(), transaction._move

    def interrupted(source, target):
        if next(calls) == 8:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(transaction, "_move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        exported("llama")[1].save(tmp_path)
    assert contents(tmp_path) == before


def edit_manifest(**changes):
    def edit(folder):
        file = folder / "nbtools.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(format=99), "format 99.*Upgrade nbtools"),
        (edit_manifest(parts=3), "damaged at parts"),
        (edit_manifest(assets=["../outside"]), "outside its folder"),
        (lambda folder: (folder / "nbtools.json").write_text("{"), "cannot be read as JSON"),
        (lambda folder: (folder / "nbtools.json").unlink(), "Load one of its files instead: model.onnx"),
        (lambda folder: next(folder.glob("*.data")).unlink(), "weights-"),
        (lambda folder: next(folder.glob("*.data")).write_bytes(b"short"), "weights-"),
        (
            lambda folder: (folder / "recipe.json").write_text(
                '{"format": 1, "steps": [{"surgery": "a", "params": {}}]}'
            ),
            "params",
        ),
    ],
)
def test_a_damaged_folder_is_named(damage, message, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    damage(folder)
    with pytest.raises(nb.Error, match=message):
        nb.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_editors_save_it(encoding, tmp_path):
    (tmp_path / "r.json").write_text((FORMAT_1 / "recipe.json").read_text(), encoding, newline="\r\n")
    assert [step.surgery.name for step in exported("gpt2")[1].replay(tmp_path / "r.json")] == ["fuse_activations"]


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", None, ""):
        with pytest.raises(nb.Error):
            exported("gpt2")[1].save(path)
    assert contents(tmp_path) == {"file": b"mine"}
