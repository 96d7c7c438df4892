"""All or nothing."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.storage import transaction
from nbtools.graph.io import writing
from tests.bundle.folders import FORMAT_1, contents, copy_of, folder_of, kept
from tests.models import exported

resource = pytest.importorskip("resource", reason="These tests fork, and limit the size of files.")


def killed_copies(start, later, copies):
    """The folder as each kill left it, and last as a whole save did."""
    command = [sys.executable, "-m", "tests.bundle.killing", start, folder_of(later), copies]
    subprocess.run(command, check=True, cwd=FORMAT_1.parents[2])
    return sorted(copies.iterdir())


def state_of(session):
    bundle = session.bundle
    return session.recipe, bundle.assets, bundle.ports, [len(model.graph) for model in bundle.values()]


def names_in(folder):
    return sorted(file.suffix if file.suffix == ".data" else file.name for file in folder.iterdir())


def test_a_kill_at_any_moment_leaves_one_whole_save(tmp_path):
    start = copy_of("decoder", tmp_path)
    (start / "notes.txt").write_text("mine")
    states, small = [state_of(kept(name)) for name in ("decoder", "forward")], kept("forward")
    # The second save starts from a kill just before the manifest moved, so it is also killed while it takes that back.
    for attempt in ("first", "second"):
        moments = killed_copies(start, "forward", tmp_path / attempt)
        found = [states.index(state_of(nb.load(moment))) for moment in moments]
        assert found == sorted(found)
        assert min(found.count(0), found.count(1)) > 5
        start = shutil.copytree(moments[found.index(1) - 1], tmp_path / f"{attempt} cut short")
        for moment in moments if attempt == "first" else moments[:12]:
            assert names_in(small.save(moment, overwrite=True)) == sorted(
                [*names_in(folder_of("forward")), "README.md", "notes.txt"]
            )


def test_a_kill_leaves_one_whole_save_where_data_files_have_fixed_names_and_other_precisions_stay(
    tmp_path, monkeypatch
):
    limit, session = (
        20_000,
        nb.Session(replace(bundle := exported("vit")[1].bundle, assets={"config.json": bundle.assets["config.json"]})),
    )
    monkeypatch.setattr(writing, "MOST_EMBEDDED_BYTES", limit)
    session.apply(S.to_float16())
    half = (session.save(tmp_path / "start", target="transformers.js") / "onnx/model_fp16.onnx_data").read_bytes()
    session.undo()
    session.save(tmp_path / "start", target="transformers.js")
    assert session.apply(S.fuse_linear()).matched
    arguments = [
        tmp_path / "start",
        session.save(tmp_path / "later"),
        tmp_path / "killed",
        "transformers.js",
        str(limit),
    ]
    subprocess.run([sys.executable, "-m", "tests.bundle.killing", *arguments], check=True, cwd=FORMAT_1.parents[2])
    moments = sorted((tmp_path / "killed").iterdir())
    sessions = list(map(nb.load, moments))
    found = [len(each.recipe.steps) for each in sessions]
    assert found == sorted(found) and set(found) == {0, 1}
    assert all(bool(nb.diff(each, session)) != bool(steps) for each, steps in zip(sessions, found, strict=True))
    for moment in moments:
        session.save(moment, target="transformers.js")
        assert (moment / "onnx/model_fp16.onnx_data").read_bytes() == half
        assert len(list((moment / "onnx").iterdir())) == 4


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_at_any_point_leaves_the_earlier_save(tmp_path):
    session = kept("encoder_decoder")
    sizes = [file.stat().st_size for file in session.save(tmp_path / "whole").iterdir()]
    folder = copy_of("decoder", tmp_path)
    before = contents(folder)
    for room in {0, *(size - 1 for size in sizes)}:
        for target in (folder, tmp_path / "new"):
            with pytest.raises(nb.Error, match=r"File too large.*free space"), files_up_to(room):
                session.save(target, overwrite=True)
        assert contents(folder) == before
        assert not (tmp_path / "new").exists()


def test_a_data_file_that_alone_does_not_fit_is_noticed(tmp_path):
    """A write that fails within the last bytes is the one that NumPy's own writer lets pass."""
    _, session = exported("gpt2")
    (data,) = session.save(tmp_path).glob("*.data")
    before = contents(tmp_path)
    assert max(map(len, before.values())) == data.stat().st_size
    with pytest.raises(nb.Error, match="File too large"), files_up_to(data.stat().st_size - 1):
        session.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_full_disk_that_shows_only_on_flushing(tmp_path, monkeypatch):
    before = contents(folder := copy_of("decoder", tmp_path))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nb.Error, match="No space left"):
        kept("forward").save(folder, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("moment", [0, 1, 4, 9, 14])
def test_an_interrupt_during_the_swap_takes_the_save_back(moment, tmp_path, monkeypatch):
    before, calls, move = contents(folder := copy_of("decoder", tmp_path)), itertools.count(), transaction._move

    def interrupted(source, target):
        if next(calls) == moment:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(transaction, "_move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kept("encoder_decoder").save(folder, overwrite=True)
    assert contents(folder) == before


def test_loads_and_saves_of_one_folder_take_turns(tmp_path):
    sessions = [kept("decoder"), kept("forward")]
    folder, states = sessions[0].save(tmp_path), list(map(state_of, sessions))

    def save_and_load(turn):
        sessions[turn % 2].save(folder, overwrite=True)
        return state_of(nb.load(folder))

    with ThreadPoolExecutor(3) as pool:
        assert all(state in states for state in pool.map(save_and_load, range(12)))
