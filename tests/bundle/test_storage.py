import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import source_of
from tests.bundle.folders import contents, copy_of, edit_json, is_same_model, kept
from tests.graph.specimens import parsed
from tests.models import exported

pytestmark = pytest.mark.quick(name=["gpt2", "t5"])

PROMPT = {"input_ids": [[5, 6, 7]]}


def test_saving_again_and_moving_changes_nothing(tmp_path):
    _, session = exported("llama")
    sizes = [sorted(map(len, contents(session.save(tmp_path / "à 模型/a b")).values())) for _ in range(3)]
    assert sizes[0] == sizes[1] == sizes[2]
    moved = (tmp_path / "à 模型/a b").rename(tmp_path / "modèle [1] déplacé")
    assert is_same_model(moved, session)
    assert nb.load(moved).generate("Hi", max_new_tokens=3).text == session.generate("Hi", max_new_tokens=3).text
    assert onnxruntime.InferenceSession(moved / "model.onnx").get_outputs()[0].name == "logits"


@pytest.mark.parametrize("name", ["gpt2", "t5", "whisper", "clip"])
def test_it_holds_no_path_of_this_machine(name, tmp_path):
    files = contents(exported(name)[1].save(tmp_path))
    assert {"nbtools.json", "recipe.json", "config.json", "tokenizer.json"} <= set(files)
    paths = re.compile(b"|".join(re.escape(bytes(path)) for path in (Path.cwd(), tmp_path, Path("site-packages"))))
    assert not [name for name, content in files.items() if paths.search(content)]


def test_configs_lose_the_paths_that_they_were_loaded_with(tmp_path):
    folder = copy_of("decoder", tmp_path)
    edit_json(folder / "config.json", encoder={"_name_or_path": "runs/zoe", "width": 3}, output_dir="C:\\zoe")
    edit_json(folder / "tokenizer_config.json", vocab_file="/home/zoe/vocab.txt", sep_token="/")
    files = contents(nb.load(folder).save(tmp_path / "out"))
    assert not [name for name, content in files.items() if b"zoe" in content]
    assert json.loads(files["config.json"])["encoder"] == {"width": 3}
    assert nb.load(tmp_path / "out").processor.sep_token == "/"


@pytest.mark.parametrize("home", ["/home/zoë k/", "C:\\Users\\zoë k\\"])
def test_another_exporters_stack_traces_lose_their_paths(home, tmp_path):
    proto = parsed("{ a = Relu(x) y = Neg(a) }")
    trace = (
        f'File "{home}env/site-packages/models/tiny.py", line 7, in forward\n    a = relu(x)\n'
        f'  File "{home}env/site-packages/torch/nn/functional.py", line 9, in relu\n    return x'
    )
    onnx.helper.set_metadata_props(proto.graph.node[0], {"pkg.torch.onnx.stack_trace": trace, "other": trace})
    proto.graph.node[1].doc_string = proto.graph.doc_string = f"{home}my net.py(12): forward\n{home}run.py(3): main"
    proto.doc_string = "See https://example.org/make.py"
    onnx.save(proto, tmp_path / "foreign.onnx")
    session = nb.load(tmp_path / "foreign.onnx")
    assert not [content for content in contents(session.save(tmp_path / "out")).values() if "zoë".encode() in content]
    model = nb.load(tmp_path / "out").bundle["model"]
    assert source_of(model.graph[0]) == "models/tiny.py:7: a = relu(x)"
    assert (model.graph[1].doc_string, model.doc_string) == (
        "my net.py(12): forward\nrun.py(3): main",
        proto.doc_string,
    )
    assert home in session.bundle["model"].graph[1].doc_string


def test_saving_over_its_own_folder_keeps_undo_and_every_other_reader(tmp_path):
    _, first = exported("gpt2")
    first.apply(S.fuse_activations())
    expected = first.run(**PROMPT)["logits"]
    session, idle, running = (nb.load(folder) for folder in [first.save(tmp_path)] * 3)
    running.run(**PROMPT)
    (old_data,) = tmp_path.glob("*.data")
    session.apply(S.quantize_weights())
    session.save(tmp_path)
    assert [step.surgery for step in nb.load(tmp_path).recipe.steps] == ["fuse_activations", "quantize_weights"]
    assert not old_data.exists()
    session.undo()
    for reader in (session, idle, running):
        np.testing.assert_array_equal(reader.run(**PROMPT)["logits"], expected)
    assert is_same_model(session.save(tmp_path), first)


def test_other_files_are_neither_removed_nor_overwritten(tmp_path):
    mine = {"notes.data": b"mine", "weights-00000000.data": b"mine", "other.onnx": b"mine", "config.json": b"mine too"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(nb.Error, match=r"would overwrite config\.json"):
        kept("decoder").save(tmp_path)
    assert contents(tmp_path) == mine
    (tmp_path / "config.json").unlink()
    for name in ("encoder_decoder", "loop", "decoder"):
        kept(name).save(tmp_path, overwrite=True)
    assert {name for name, content in contents(tmp_path).items() if content == b"mine"} == mine.keys() - {"config.json"}
    assert not [*tmp_path.glob("*_model.onnx"), *tmp_path.glob("*.gz")]


def test_a_folder_in_the_place_of_a_saved_file_is_left_alone(tmp_path):
    folder = copy_of("decoder", tmp_path)
    (folder / "config.json").unlink()
    (folder / "config.json").mkdir()
    (folder / "config.json/notes").write_text("mine")
    with pytest.raises(nb.Error, match=r"would overwrite config\.json"):
        kept("decoder").save(folder, overwrite=True)
    assert (folder / "config.json/notes").read_text() == "mine"


def test_a_save_does_not_reach_through_a_link(tmp_path):
    folder, elsewhere = copy_of("decoder", tmp_path), tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "notes").write_text("mine")
    (folder / "link").symlink_to(elsewhere)
    edit_json(folder / "nbtools.json", assets=["link/notes"])
    with pytest.raises(nb.Error, match="is a link"):
        kept("decoder").save(folder, overwrite=True)
    assert contents(elsewhere) == {"notes": b"mine"}


def test_assets_may_lie_in_subfolders(tmp_path):
    bundle = kept("decoder").bundle
    session = nb.Session(replace(bundle, assets={**bundle.assets, "more templates/é.jinja": b"{{ 1 }}"}))
    for _ in range(2):
        assert is_same_model(session.save(tmp_path), session)


@pytest.mark.parametrize("manifest", ["{", '{"format": 2}'])
def test_a_save_that_cannot_be_read_is_not_replaced(manifest, tmp_path):
    folder = copy_of("decoder", tmp_path)
    (folder / "nbtools.json").write_text(manifest)
    before = contents(folder)
    with pytest.raises(nb.Error, match=r"Cannot tell which files.*Choose another folder"):
        kept("decoder").save(folder)
    assert contents(folder) == before
    assert is_same_model(kept("forward").save(folder, overwrite=True), kept("forward"))
    assert before.keys() <= contents(folder).keys()


@pytest.mark.parametrize(("name", "message"), [("file", "a folder"), ("file/x", "Cannot save")])
def test_a_path_that_is_no_folder_is_refused(name, message, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(nb.Error, match=message):
        kept("decoder").save(tmp_path / name)
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
