"""A save never destroys what it cannot bring back."""

import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.storage import transaction
from nbtools.bundle.storage.standalone import StandaloneFile
from nbtools.graph.snapshot import snapshot
from tests.bundle.folders import contents, copy_of, edit_json, is_same_model, kept
from tests.graph.specimens import parsed
from tests.models import exported

PROMPT = {"input_ids": [[5, 6, 7]]}


def fresh(name="decoder"):
    """As from an export: it has loaded no file."""
    return nb.Session(kept(name).bundle)


def fine_tuned(session):
    """Another model, in which one number of one small weight differs."""
    model = snapshot(session.bundle["decoder"])
    bias = model.graph.initializers["transformer.ln_f.bias"]
    array = bias.const_value.numpy().copy()
    array[-1] += 1e-3
    bias.const_value = type(bias.const_value)(array, name=bias.name)
    return nb.Session(replace(session.bundle, parts={"decoder": model}))


def assert_refused(save, folder, message):
    before = contents(folder), sorted(folder.rglob("*"))
    with pytest.raises(nb.Error, match=f"{message}.*overwrite=True"):
        save(folder)
    assert (contents(folder), sorted(folder.rglob("*"))) == before


def test_the_same_model_is_replaced_across_steps_and_sessions(tmp_path):
    session = fresh()
    session.save(tmp_path)
    for surgery in (S.quantize_weights(), S.generation_loop()):
        session.apply(surgery)
        assert is_same_model(session.save(tmp_path), session)
    nb.load(tmp_path).save(tmp_path)
    assert is_same_model(fresh().save(tmp_path), fresh())
    assert len(list(tmp_path.glob("*.data"))) == 1


def test_an_export_with_another_opset_is_the_same_model(tmp_path):
    exported("gpt2")[1].save(tmp_path)
    again = nb.export(nb.tiny("gpt2"), opset=18)
    assert nb.load(again.save(tmp_path)).bundle["decoder"].opset_imports[""] == 18


def test_another_model_is_not_replaced(tmp_path):
    folder = fresh().save(tmp_path / "out")
    bundle = fresh().bundle
    config = bundle.assets["config.json"].replace(b"gelu_new", b"relu")
    other_config = nb.Session(replace(bundle, assets={**bundle.assets, "config.json": config}))
    for other in (fine_tuned(fresh()), other_config, fresh("forward"), nb.load(folder / "model.onnx")):
        assert_refused(other.save, folder, r"model\.onnx.*another model")
    assert is_same_model(other_config.save(folder, overwrite=True), other_config)


def test_files_of_other_tools_without_weights_are_told_apart(tmp_path):
    for name in ("Relu", "Neg"):
        onnx.save(parsed(f"{{ y = {name}(x) }}"), tmp_path / f"{name}.onnx")
    for _ in range(2):
        folder = nb.load(tmp_path / "Relu.onnx").save(tmp_path / "out")
    assert_refused(nb.load(tmp_path / "Neg.onnx").save, folder, "another model")
    assert_refused(nb.load(folder / "model.onnx").save, copy_of("decoder", tmp_path), "another model")


def test_a_piece_does_not_replace_the_whole(tmp_path):
    session = fresh("encoder_decoder")
    folder = session.save(tmp_path / "t5")
    assert_refused(nb.load(folder / "encoder_model.onnx").save, folder, r"delete .*decoder_model\.onnx.*tokenizer")
    session.apply(S.generation_loop())
    assert_refused(session.save, folder, r"encoder_model\.onnx.*other graphs")
    for number, whole in enumerate((fresh(), nb.load(copy_of("decoder", tmp_path) / "model.onnx"))):
        folder = whole.save(tmp_path / str(number))
        whole.apply(S.extract("transformer.h.0.mlp"))
        assert_refused(whole.save, folder, r"model\.onnx")


def edit_graph(file):
    proto = onnx.load(file, load_external_data=False)
    proto.doc_string = "mine"
    file.write_bytes(proto.SerializeToString())


EDITS = {
    "generation_config.json": lambda file: edit_json(file, max_length=7),
    "chat_template.jinja": lambda file: file.write_text("mine"),
    "recipe.json": lambda file: edit_json(file, steps=[{"surgery": "simplify"}]),
    "nbtools.json": lambda file: edit_json(file, lossy=True),
    "model.onnx": edit_graph,
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_replaced_only_by_a_session_that_loaded_it(name, tmp_path):
    before = nb.load(fresh().save(tmp_path))
    EDITS[name](tmp_path / name)
    assert_refused(before.save, tmp_path, f"edits to {name}")
    after = nb.load(tmp_path)
    for surgery in (S.fuse_norms(), S.quantize_weights()):
        after.apply(surgery)
        after.save(tmp_path)
    nb.load(tmp_path).save(tmp_path)
    # No export brings the edit back, although a save has since taken it in.
    assert_refused(fresh().save, tmp_path, f"edits to {name}")
    fresh().save(tmp_path, overwrite=True)
    assert is_same_model(fresh().save(tmp_path), fresh())


def test_edited_weights_count_and_a_missing_file_does_not(tmp_path):
    (data,) = fresh().save(tmp_path).glob("*.data")
    data.write_bytes(data.read_bytes()[::-1])
    assert_refused(fresh().save, tmp_path, data.name)
    data.unlink()
    (tmp_path / "config.json").unlink()
    assert is_same_model(fresh().save(tmp_path), fresh())


def test_a_checkpoint_keeps_its_meaning(tmp_path):
    model, session = exported("gpt2")
    model.save_pretrained(session.save(tmp_path / "both"))
    assert_refused(session.save, tmp_path / "both", r"config\.json")
    model.save_pretrained(checkpoint := tmp_path / "checkpoint")
    graph = nb.load(tmp_path / "both/model.onnx")
    for each in (session, graph):
        assert_refused(each.save, checkpoint, r"checkpoint in model\.safetensors")
    graph.save(tmp_path / "both", overwrite=True)
    assert contents(checkpoint).items() <= contents(tmp_path / "both").items()


def test_a_link_is_replaced_only_on_request_and_its_target_never(tmp_path):
    folder = fresh().save(tmp_path / "out")
    content = (folder / "config.json").rename(tmp_path / "shared.json").read_bytes()
    (folder / "config.json").symlink_to("../shared.json")
    assert_refused(fresh().save, folder, r"link config\.json")
    fresh("forward").save(folder, overwrite=True)
    assert (tmp_path / "shared.json").read_bytes() == content


def test_an_interrupt_brings_back_files_and_links_that_were_to_be_overwritten(tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    (folder / "config.json").write_text("mine")
    (folder / "model.onnx").symlink_to("../nowhere")
    session, move = fresh(), transaction._move
    for moment in range(11):
        calls = itertools.count()

        def interrupted(source, target, calls=calls, moment=moment):
            if next(calls) == moment:
                raise KeyboardInterrupt
            move(source, target)

        monkeypatch.setattr(transaction, "_move", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.save(folder, overwrite=True)
        assert (contents(folder), (folder / "model.onnx").readlink()) == ({"config.json": b"mine"}, Path("../nowhere"))


def test_overwrite_leaves_an_edited_graph_that_is_not_in_the_way(tmp_path):
    fresh("encoder_decoder").save(tmp_path)
    edit_graph(tmp_path / "encoder_model.onnx")
    fresh().save(tmp_path, overwrite=True)
    assert sorted(file.name for file in tmp_path.glob("*.onnx")) == ["encoder_model.onnx", "model.onnx"]
    assert nb.load(tmp_path / "encoder_model.onnx").bundle["model"].doc_string == "mine"


@pytest.mark.parametrize("given", ["no", 1, None])
def test_overwrite_is_true_or_false(given, tmp_path):
    session = fresh()
    for save in (session.save, session.recipe.save, session.report):
        with pytest.raises(nb.Error, match="True or False"):
            save(tmp_path / "x.html", overwrite=given)


@pytest.mark.parametrize("backup", ["backup.onnx", "model.onnx.bak", "old/deeper/model.onnx"])
def test_a_data_file_stays_while_another_graph_reads_it(backup, tmp_path):
    session = fresh()
    (data,) = session.save(tmp_path).glob("*.data")
    weights, graph = data.read_bytes(), tmp_path / backup
    graph.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(tmp_path / "model.onnx", graph)
    if graph.parent != tmp_path:
        graph.with_name(data.name).symlink_to(f"../../{data.name}")
    session.apply(S.quantize_weights())
    session.save(tmp_path)
    fresh("forward").save(tmp_path, overwrite=True)
    assert data.read_bytes() == weights
    if graph.parent == tmp_path:
        assert onnxruntime.InferenceSession(graph).get_outputs()[0].name == "logits"
    graph.unlink()
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    fresh("forward").save(tmp_path)
    assert not data.exists()


def test_a_whole_copy_below_the_folder_needs_none_of_its_data(tmp_path):
    (data,) = (folder := fresh().save(tmp_path / "out")).glob("*.data")
    shutil.copytree(folder, tmp_path / "copy").rename(folder / "copy")
    fresh().save(folder)
    assert not data.exists()
    assert is_same_model(folder / "copy", fresh())


def test_a_folder_of_the_first_release_is_replaced_only_where_nothing_can_be_lost(tmp_path):
    folders = (copy_of("decoder", tmp_path / str(number)) for number in itertools.count())
    again = nb.Session(kept("decoder").bundle, earlier=kept("decoder").recipe)
    for session in (kept("decoder"), again):
        session.apply(S.quantize_weights())
        assert is_same_model(session.save(next(folders)), session)
    assert_refused(fine_tuned(fresh()).save, next(folders), r"model\.onnx.*older nbtools")
    for name in ("generation_config.json", "chat_template.jinja", "recipe.json", "model.onnx"):
        EDITS[name]((folder := next(folders)) / name)
        for session in (kept("decoder"), again):
            assert_refused(session.save, folder, name)
        nb.load(folder).save(folder)


@pytest.mark.parametrize("name", ["decoder", "loop"])
@pytest.mark.parametrize("entry", [".", "model.onnx"])
def test_a_loaded_session_needs_none_of_its_files(name, entry, tmp_path):
    folder = copy_of(name, tmp_path)
    session, twin = nb.load(folder / entry), nb.load(copy_of(name, tmp_path / "twin") / entry)
    for file in folder.iterdir():
        os.truncate(file, 0)
    assert not nb.diff(session.save(tmp_path / "again"), twin)
    if entry == ".":
        np.testing.assert_array_equal(session.run(**PROMPT)["logits"], twin.run(**PROMPT)["logits"])
        assert session.generate("Hi", max_new_tokens=2).text == twin.generate("Hi", max_new_tokens=2).text


def test_a_recipe_replaces_only_one_that_it_can_bring_back(tmp_path):
    def saving(session, name="r.json"):
        return lambda folder: session.recipe.save(folder / name)

    session, other = fresh(), fresh()
    session.apply(S.fuse_norms())
    saving(session)(tmp_path)
    session.undo()
    session.apply(S.simplify())
    saving(session)(tmp_path)
    assert_refused(saving(other), tmp_path, r"other steps: simplify\(\)")
    for surgery in (S.simplify(), S.fuse_norms()):
        other.apply(surgery)
    saving(other)(tmp_path)
    edit_json(tmp_path / "r.json", steps=[{"surgery": "simplify"}])
    assert_refused(saving(other), tmp_path, "by hand")
    other.replay(tmp_path / "r.json")
    saving(other)(tmp_path)

    (data,) = session.save(tmp_path).glob("*.data")
    for name in (data.name, "config.json", "recipe.json"):
        assert_refused(saving(other, name), tmp_path, name)
    session.recipe.save(tmp_path / "r.json", overwrite=True)
    assert session.recipe.load(tmp_path / "r.json") == session.recipe


def test_a_report_replaces_only_an_unedited_one_on_the_same_model(tmp_path):
    def reporting(session, **options):
        return lambda folder: session.report(folder / "r.html", parity=False, **options)

    for _ in range(2):
        file = reporting(fresh())(tmp_path)
    assert_refused(reporting(fine_tuned(fresh())), tmp_path, "another model")
    file.write_bytes(file.read_bytes().replace(b"<h1>", b"<h1>Mine"))
    assert_refused(reporting(fresh()), tmp_path, "edited")
    assert "Mine" not in reporting(fresh(), overwrite=True)(tmp_path).read_text()[:9000]


@pytest.mark.parametrize("moment", range(4))
def test_an_interrupt_leaves_a_standalone_file_with_its_weights(moment, tmp_path, monkeypatch):
    monkeypatch.setattr("nbtools.graph.io.writing.MOST_EMBEDDED_BYTES", 1000)
    file = StandaloneFile(tmp_path / "a.onnx", "0" * 64)
    file.write(fresh_graph := nb.load(copy_of("decoder", tmp_path) / "model.onnx").bundle)
    before, calls, move = contents(tmp_path), itertools.count(), Path.replace

    def interrupted(source, target):
        if next(calls) == moment:
            raise KeyboardInterrupt
        move(source, target)

    smaller = nb.Session(fresh_graph).preview(S.to_float16()).after
    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        file.write(smaller)
    assert contents(tmp_path) == before
