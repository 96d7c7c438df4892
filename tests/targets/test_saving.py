"""What a save for a target refuses, keeps and leaves alone."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli import main
from nbtools.graph.io import writing
from nbtools.targets import TARGETS, interface
from tests.bundle.folders import kept
from tests.models import assert_close, batch, logits_of
from tests.targets.saves import STEPS, prepare, read_manifest

OTHERS = ["genai", "transformers.js", "optimum"]
WEB = {"target": "transformers.js"}


def read_all(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def list_graphs(folder):
    return sorted(file.name for file in (folder / "onnx").iterdir())


@pytest.mark.quick
@pytest.mark.parametrize("target", OTHERS)
def test_the_session_is_unchanged_and_the_edits_are_listed(tmp_path, target):
    model, session = prepare("llama, optimize")
    before = session.bundle, list(session.history), session.recipe
    session.save(tmp_path, target=target)
    assert (session.bundle, list(session.history), session.recipe) == before
    recorded = read_manifest(tmp_path)["target"]
    assert recorded["name"] == target
    assert "no longer takes past_sequence_length" in recorded["edits"][0]
    assert all(edit in (tmp_path / "README.md").read_text() for edit in recorded["edits"])
    assert nb.load(tmp_path).parity(reference=model).finding == "rounding"


@pytest.mark.parametrize("first", OTHERS)
@pytest.mark.parametrize("second", TARGETS)
def test_a_loaded_folder_can_be_optimized_and_saved_for_any_target(tmp_path, first, second):
    model, session = prepare("llama, optimize")
    loaded = nb.load(session.save(tmp_path / "first", target=first))
    loaded.optimize()
    inputs = batch(2, 6, padded=True)
    again = nb.load(loaded.save(tmp_path / "second", target=second))
    assert again.generate(**inputs, max_new_tokens=6).sequences.tolist() == (
        model.generate(**inputs, max_new_tokens=6).tolist()
    )


@pytest.mark.parametrize(
    ("target", "case", "message"),
    [
        *((target, "llama, static", "shapes are fixed. Undo static_cache") for target in OTHERS),
        *((target, "llama, loop", "Undo generation_loop") for target in OTHERS),
        *((target, "llama@monolith", "no KV cache. Export it without layout=") for target in OTHERS),
        *((target, "speecht5", "cannot take this model") for target in OTHERS),
        ("optimum", "lfm2", "convolution or recurrent state"),
        ("optimum", "idefics3", "may hold pixel_values"),
        ("genai", "voxtral", "no pipeline for the audio input of 'voxtral'"),
        ("genai", "mamba2", "no attention layer"),
        ("genai", "deepseek_v3", "Apply absorb_latents"),
        ("transformers.js", "jamba", "model type 'jamba'"),
        ("transformers.js", "mixtral", "model type 'mixtral'"),
        ("genai", "t5", "no causal language model"),
        ("genai", "bert", "no causal language model"),
        ("optimum", "whisper", "only models that read text"),
        ("optimum", "bert, fixed", "Undo fix_shapes"),
        ("transformers.js", "pix2struct", "model type 'pix2struct'"),
        ("transformers.js", "falcon", "multi_query"),
        ("transformers.js", "sam", "the input 'input_boxes'"),
        ("transformers", "llama", "Did you mean 'transformers.js'"),
        (None, "llama", "Unknown target None"),
    ],
)
def test_what_a_target_cannot_serve_is_refused_with_the_remedy(tmp_path, target, case, message):
    with pytest.raises(nb.Error, match=message):
        prepare(case)[1].save(tmp_path / "out", target=target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", OTHERS)
def test_a_plain_file_is_refused(tmp_path, target):
    plain = nb.load(prepare("llama")[1].save(tmp_path / "llama.onnx"))
    with pytest.raises(nb.Error, match="cannot take this model"):
        plain.save(tmp_path / "out", target=target)


@pytest.mark.parametrize("target", OTHERS)
def test_a_custom_processor_is_refused(tmp_path, target):
    bundle = prepare("llama")[1].bundle
    session = nb.Session(replace(bundle, assets={**bundle.assets, "custom_processor.json": b'{"class": "Mine"}'}))
    with pytest.raises(nb.Error, match="custom code"):
        session.save(tmp_path, target=target)


@pytest.mark.parametrize("target", OTHERS)
def test_folders_of_the_first_release_can_be_shipped(tmp_path, target):
    inputs = {"input_ids": [[5, 6, 7]], "max_new_tokens": 4}
    for name in ("decoder", "shared_cache", *(["merged_decoder", "indirect_cache"] if target != "genai" else [])):
        session = kept(name)
        if target == "transformers.js" and session.lowest_runtime == "1.32":
            with pytest.raises(nb.Error, match="17 inputs, and the program brings an older one"):
                session.save(tmp_path / name, target=target)
        else:
            shipped = nb.load(session.save(tmp_path / name, target=target))
            np.testing.assert_array_equal(shipped.generate(**inputs).sequences, session.generate(**inputs).sequences)


def test_a_wrong_edit_is_caught_before_anything_is_written(tmp_path, monkeypatch):
    @S.define
    def shift_norm(draft):
        draft.set_weight("model.norm.weight", draft.weight("model.norm.weight") + 0.01)

    monkeypatch.setattr(interface, "make_cache_dynamic", lambda editor: editor.require(shift_norm()))
    with pytest.raises(nb.Error, match=r"differ from the session's .* Nothing was saved"):
        prepare("llama")[1].save(tmp_path / "out", target="optimum")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("target", "name"), [("genai", "llama"), ("optimum", "t5"), ("transformers.js", "bert")])
def test_renamed_inputs_and_outputs_get_their_exported_names(tmp_path, target, name):
    @S.define(promise="interface")
    def rename(draft):
        for value in (*draft.graph.inputs, *draft.graph.outputs):
            value.name = f"my_{value.name}"

    _, session = prepare(name)
    session.apply(rename())
    loaded = nb.load(session.save(tmp_path, target=target))
    names = [value.name for model in loaded.bundle.values() for value in (*model.graph.inputs, *model.graph.outputs)]
    assert "input_ids" in names and not [name for name in names if name.startswith("my_")]


@pytest.mark.quick
def test_another_precision_lies_beside_the_first(tmp_path):
    _, session = prepare("llama, optimize")
    first = read_all(session.save(tmp_path, **WEB))["onnx/model.onnx"]
    for step in ("8 bits", "4 bits", "float16"):
        session.apply(STEPS[step])
        session.save(tmp_path, **WEB)
        session.undo()
    assert list_graphs(tmp_path) == ["model.onnx", "model_fp16.onnx", "model_q4.onnx", "model_quantized.onnx"]
    assert (tmp_path / "onnx/model.onnx").read_bytes() == first
    assert json.loads((tmp_path / "config.json").read_text())["transformers.js_config"]["dtype"] == "fp32"
    assert nb.load(tmp_path).recipe.steps[-1].surgery == "to_float16"
    assert "quantize_weights(bits=4" in (tmp_path / "README.md").read_text()
    (tmp_path / "onnx/model_q4.onnx").unlink()
    assert not nb.load(session.save(tmp_path, **WEB)).bundle.lossy
    assert list(read_manifest(tmp_path)["precisions"]) == ["fp32", "q8", "fp16"]


def test_no_precision_is_lost_to_an_edit_another_model_or_another_target(tmp_path):
    _, session = prepare("llama")
    session.save(tmp_path, **WEB)
    prepare("llama, 8 bits")[1].save(tmp_path, **WEB)
    with (tmp_path / "onnx/model.onnx").open("ab") as file:
        file.write(onnx.ModelProto(doc_string="mine").SerializeToString())
    before = read_all(tmp_path)
    other = prepare("gpt2")[1]
    attempts = [(session, WEB, "discard edits to onnx/model.onnx"), (other, WEB, "another model")]
    for saver, options, message in [*attempts, (session, {}, "delete onnx/model.onnx, onnx/model_quantized.onnx")]:
        with pytest.raises(nb.Error, match=message):
            saver.save(tmp_path, **options)
        assert read_all(tmp_path) == before
    other.save(tmp_path, **WEB, overwrite=True)
    assert list_graphs(tmp_path) == ["model.onnx"]


def test_past_2_gb_each_graph_has_the_data_file_that_is_downloaded(tmp_path, monkeypatch):
    model, session = prepare("t5")
    monkeypatch.setattr(writing, "MOST_EMBEDDED_BYTES", 100_000)
    for _ in range(2):
        session.save(tmp_path, **WEB)
    graphs = ["decoder_model_merged.onnx", "encoder_model.onnx"]
    assert list_graphs(tmp_path) == [name + suffix for name in graphs for suffix in ("", "_data")]
    inputs = {**batch(1, 5), "decoder_input_ids": batch(1, 3)["input_ids"]}
    assert_close(nb.load(tmp_path).run(**inputs)["logits"], logits_of(model, **inputs))
    session.apply(STEPS["8 bits"])
    session.save(tmp_path, **WEB)
    config = json.loads((tmp_path / "config.json").read_text())["transformers.js_config"]
    assert config["use_external_data_format"] == dict.fromkeys(graphs, True)
    assert len(list_graphs(tmp_path)) == 6
    session.undo()
    (tmp_path / "onnx/copy.onnx").write_bytes((tmp_path / "onnx/encoder_model.onnx").read_bytes())
    with pytest.raises(nb.Error, match=r"encoder_model\.onnx_data, which another graph in the folder reads"):
        session.save(tmp_path, **WEB)
    with pytest.raises(nb.Error, match="past 2 GB"):
        prepare("llama")[1].save(tmp_path / "one.onnx")


@pytest.mark.quick
def test_one_self_contained_file(tmp_path):
    model, session = prepare("gpt2@monolith")
    file = session.save(tmp_path / "gpt2.onnx")
    assert list(tmp_path.iterdir()) == [file]
    inputs = {**batch(2, 5), "position_ids": np.tile(np.arange(5), (2, 1))}
    runtime = ort.InferenceSession(file.read_bytes())
    (logits,) = runtime.run(None, {each.name: np.asarray(inputs[each.name]) for each in runtime.get_inputs()})
    assert_close(logits, logits_of(model, **batch(2, 5)))
    session.save(file)
    for case, options, message in (
        ("llama", {}, "written for another model"),
        ("t5", {}, "it has 2 graphs"),
        ("gpt2", {"target": "genai"}, "genai loads a folder"),
    ):
        with pytest.raises(nb.Error, match=message):
            prepare(case)[1].save(file, **options)


def test_the_command_saves_for_a_target(tmp_path, capsys):
    nb.tiny("llama", num_hidden_layers=1).save_pretrained(checkpoint := tmp_path / "llama")
    prepare("llama, optimize")[1].recipe.save(recipe := tmp_path / "recipe.json")
    command = ["export", str(checkpoint), "-o", str(tmp_path / "out"), "--recipe", str(recipe), "--target"]
    assert main([*command, "gemai"]) != 0
    assert "Did you mean 'genai'?" in capsys.readouterr().err
    assert main([*command, "genai"]) == 0
    assert "share a buffer" in capsys.readouterr().out
    assert "Passed (rounding) against PyTorch" in (tmp_path / "out/README.md").read_text()
    assert (tmp_path / "out/genai_config.json").exists()
