"""`nb.load` of a hub id. All but the last test use a stand-in for the hub's client, which serves a local folder."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import errors

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli import main
from tests.graph.test_any_file import network

ID = "owner/name"


class NoSuchRepository(errors.RepositoryNotFoundError):
    def __init__(self):
        Exception.__init__(self, "404")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(folder=tmp_path / "remote", downloads=[], requests=[], is_down=False)
    cache = tmp_path / "cache" / "models--owner--name"
    snapshot = cache / "snapshots" / ("0" * 40)

    def model_info(self, hub_id):
        hub.requests.append(hub_id)
        if hub.is_down:
            raise ConnectionError("no route")
        if hub_id != ID:
            raise NoSuchRepository
        files = (file.relative_to(hub.folder).as_posix() for file in hub.folder.rglob("*") if file.is_file())
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files])

    def download(hub_id, file, local_files_only):
        assert local_files_only == hub.is_down
        if not (link := snapshot / file).exists():
            hub.downloads.append(file)
            for folder in (link.parent, cache / "blobs", cache / "refs"):
                folder.mkdir(parents=True, exist_ok=True)
            (cache / "refs" / "main").write_text(snapshot.name)
            link.symlink_to(shutil.copy(hub.folder / file, cache / "blobs" / str(len(hub.downloads))))
        return str(link)

    def add(*files):
        for file in (hub.folder / each for each in files):
            file.parent.mkdir(parents=True, exist_ok=True)
            onnx.save(network()[0], file, save_as_external_data=True, location=f"{file.name}_data")

    hub.add = add
    hub.folder.mkdir()
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.chdir(tmp_path)
    return hub


@pytest.mark.parametrize(
    ("files", "arguments", "chosen"),
    [
        (["model.onnx", "onnx/model.onnx"], [ID], "model.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], [ID], "onnx/model.onnx"),
        (["voices/one.onnx"], [ID], "voices/one.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], [ID, "./onnx/model_q4.onnx"], "onnx/model_q4.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], [f"hf://{ID}/onnx/model_q4.onnx"], "onnx/model_q4.onnx"),
        (["model.onnx"], [f"hf://{ID}"], "model.onnx"),
    ],
)
def test_only_the_chosen_graph_and_its_data_are_downloaded(hub, files, arguments, chosen):
    hub.add(*files)
    session = nb.load(*arguments)
    assert hub.downloads == [chosen, f"{chosen}_data"]
    assert not nb.diff(session, network()[0])
    assert f"{ID}/{chosen}" in str(session)


@pytest.mark.parametrize("inside", [None, "saves/first"])
def test_a_saved_folder_comes_with_its_recipe(hub, inside):
    hub.add("other.onnx")
    session = nb.load(hub.folder, "other.onnx")
    session.apply(S.fuse_activations())
    session.save(hub.folder / (inside or ""))
    loaded = nb.load(ID, file=inside)
    assert (loaded.recipe.steps, bool(nb.diff(loaded, session))) == (session.recipe.steps, False)
    assert not [file for file in hub.downloads if "other" in file or "README" in file]


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        (["a.onnx", "b.onnx"], [ID], r"Pick one of its files with file=.*a\.onnx, b\.onnx"),
        (["onnx/model.onnx"], [ID, "model.onnx"], r"Did you mean 'onnx/model\.onnx'"),
        ([], [ID], r"holds no \.onnx file.*nb\.export"),
        ([], ["owner/other"], "does not exist in the current folder.*no such repository"),
        ([], ["hf://owner"], "no address"),
        ([], [f"hf://{ID}/a.onnx", "b.onnx"], "with no file="),
        ([], [ID, 3], "Expected the path"),
    ],
)
def test_what_cannot_be_chosen_is_explained_before_any_download(hub, files, arguments, message):
    hub.add(*files)
    with pytest.raises(nb.Error, match=message):
        nb.load(*arguments)
    assert hub.downloads == []


@pytest.mark.parametrize("path", ["remote/modle", "out/model.onnx", "./out/model", "a/b/c", "model", Path(ID)])
def test_a_mistyped_path_is_called_that_and_never_sent_to_the_hub(hub, path):
    with pytest.raises(nb.Error, match=r"does not exist\. Check the path"):
        nb.load(path)
    assert hub.requests == []


def test_without_a_network_the_cache_serves(hub):
    hub.add("model.onnx", "other.onnx")
    hub.is_down = True
    with pytest.raises(nb.Error, match=r"no route.*network"):
        nb.load(ID)
    hub.is_down = False
    session = nb.load(ID)
    hub.is_down = True
    assert not nb.diff(nb.load(ID), session)
    with pytest.raises(nb.Error, match=r"cannot be reached.*lacks that file"):
        nb.load(ID, "other.onnx")


def test_view_diff_and_the_command_line_take_a_hub_id(hub, capsys):
    hub.add("model.onnx")
    onnx.save(network(13)[0], "older.onnx")
    assert "nodes" in str(nb.view(ID)) or "box" in str(nb.view(ID))
    main(["diff", f"hf://{ID}/model.onnx", "older.onnx"])
    assert capsys.readouterr().out.strip() == str(diff := nb.diff(ID, "older.onnx"))
    assert diff


@pytest.mark.hub
def test_a_real_repository():
    session = nb.load("Xenova/all-MiniLM-L6-v2", file="onnx/model_quantized.onnx")
    ids = np.array([[101, 7592, 102]])
    hidden = session.run(input_ids=ids, attention_mask=ids > 0, token_type_ids=0 * ids)["last_hidden_state"]
    assert hidden.shape == (1, 3, 384)
    assert "Xenova/all-MiniLM-L6-v2/onnx/model.onnx" in str(nb.load("Xenova/all-MiniLM-L6-v2"))
