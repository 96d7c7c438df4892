"""A session on a single file: running it, saving it, and going on with it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.bundle.storage import saving
from nbtools.graph.io import writing
from nbtools.graph.weights import tensors_by_part
from nbtools.surgery import generation_loop
from tests.models import assert_close, batch, exported, logits_of, op_types, prompts_for
from tests.surgery.in_graph.loop.files import FORMS, File, assert_same_search, looped, plainly

PROMPT = batch(2, 5, padded=True)


def weights_of(bundle):
    return sum(tensor.nbytes for _, _, tensor in tensors_by_part(bundle) if tensor.nbytes > 1024)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "own"), [("gpt2", ["input_ids", "attention_mask"]), ("whisper", ["input_features"])], ids=str
)
def test_the_saved_file_is_standard_onnx_with_each_weight_once(name, own, form, tmp_path):
    if (name, form) == ("whisper", "sampled beams"):
        form = "beams"
    _, session = looped(name, form)
    session.save(tmp_path)
    assert [file.name for file in tmp_path.iterdir() if file.suffix in (".onnx", ".data")] == ["model.onnx"]
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert {node.domain for node in session.bundle["model"].graph.all_nodes()} == {""}
    assert "Loop" in op_types(session)
    required = File(tmp_path / "model.onnx").session.get_inputs()
    assert [each.name for each in required] == [*own, "max_new_tokens"]
    assert (required[-1].type, required[-1].shape) == ("tensor(int64)", [])
    assert weights_of(session.bundle) <= weights_of(session.bundle.inside)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.gz")) < 0.2 * weights_of(session.bundle)


@pytest.mark.parametrize("name", ["gpt2", "t5", "pix2struct"])
def test_the_printed_snippet_runs_with_onnxruntime_and_numpy_alone(name, tmp_path):
    _, session = looped(name, "sampling")
    code = session.bundle.search.snippet
    assert all(line.strip() in shown for line in code.splitlines() for shown in (str(session), str(session.history[0])))
    session.save(tmp_path)
    check = "import sys; assert not {'torch', 'nbtools', 'onnx'} & set(sys.modules); assert sequences.shape[1] > 1"
    subprocess.run([sys.executable, "-c", f"{code}\n{check}"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("most", [writing.MOST_EMBEDDED_BYTES, 1000], ids=["embedded", "too large"])
def test_all_of_it_survives_saving_and_loading(most, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_EMBEDDED_BYTES", most)
    model, session = looped("t5", "beams")
    session.save(tmp_path / "first")
    nb.load(tmp_path / "first").save(tmp_path / "second")
    loaded, inputs = nb.load(tmp_path / "second"), prompts_for(model, 2)
    assert len(list(tmp_path.glob("second/*.data"))) == (most == 1000)
    expected = plainly(model, inputs, num_beams=3, max_new_tokens=5)
    assert_same_search(File(tmp_path / "second/model.onnx")(**inputs, max_new_tokens=5), expected)
    assert_same_search(vars(loaded.generate(**inputs, max_new_tokens=5)), expected)
    one_pass = {**inputs, "decoder_input_ids": expected.sequences}
    assert_close(loaded.run(**one_pass)["logits"], logits_of(model, **one_pass))
    assert loaded.parity(reference=model, max_new_tokens=3).finding == "rounding"
    assert not nb.diff(loaded.bundle.inside, session.bundle.inside)
    assert loaded.bundle.search == session.bundle.search


def test_the_file_can_be_written_alone(tmp_path):
    model, session = looped("gpt2")
    saving.write_single_file(session.bundle, tmp_path / "alone.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["alone.onnx"]
    found = File(tmp_path / "alone.onnx")(**PROMPT, max_new_tokens=3)
    assert_same_search(found, plainly(model, PROMPT, max_new_tokens=3))


def test_a_replaced_or_damaged_file_is_named(tmp_path):
    looped("gpt2")[1].save(tmp_path / "gpt2")
    looped("t5")[1].save(tmp_path / "t5").joinpath("model.onnx").replace(tmp_path / "gpt2/model.onnx")
    with pytest.raises(nb.Error, match="no longer holds the weight"):
        nb.load(tmp_path / "gpt2")
    (tmp_path / "gpt2/decoder.skeleton.gz").write_bytes(b"")
    with pytest.raises(nb.Error, match=r"decoder\.skeleton\.gz"):
        nb.load(tmp_path / "gpt2")


def test_generate_and_parity_run_the_file_itself():
    model, session = exported("gpt2")
    session.apply(generation_loop())
    body = next(session.bundle["model"].graph.subgraphs())
    next(node for node in body if node.op_type == "ArgMax").op_type = "ArgMin"
    assert not np.array_equal(
        session.generate(**PROMPT, max_new_tokens=3).sequences, model.generate(**PROMPT, max_new_tokens=3)
    )
    assert session.parity(max_new_tokens=3).finding == "different search"


def test_parity_says_that_it_does_not_sample():
    _, session = exported("gpt2")
    parity = session.preview(generation_loop(do_sample=True, top_p=0.8, num_return_sequences=2)).parity()
    assert parity.finding == "rounding"
    assert "Sampling was off" in parity.verdict


def test_a_long_search_can_be_interrupted():
    _, session = looped("llama", "beams")

    def interrupt(doing):
        if doing == "running the model":
            raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        session.generate(**PROMPT, max_new_tokens=30_000, eos_token_id=None)
    assert session.generate(**PROMPT, max_new_tokens=2).sequences.shape == (2, 7)


@pytest.mark.parametrize(("name", "block"), [("gpt2", "transformer.h.1"), ("t5", "decoder.block.1")])
def test_the_diff_tells_one_story_and_the_view_opens_the_loop(name, block):
    _, session = exported(name)
    fused = session.apply(S.fuse_norms())
    step = session.apply(generation_loop(num_beams=2))
    story = [group.summary for group in step.diff.groups]
    assert story[0].endswith("decoder -> one graph that generates, by Loop")
    assert story[1] == "inputs are now input_ids, attention_mask, max_new_tokens"
    whole = session.diff()
    assert {group.summary for group in whole.groups} == {*story, *(group.summary for group in fused.diff.groups)}
    view = whole.view()
    for entry in range(len(whole.groups)):
        view.pick(entry)
        assert view._repr_html_()
    assert "Loop body" in str(session.view(block))
    assert "checks" in str(session.view())


def test_undo_brings_the_host_s_search_back():
    _, session = looped("t5")
    session.undo()
    assert (list(session.bundle), session.bundle.search) == (["encoder", "decoder"], None)
    assert session.generate("Hello", num_beams=2, bad_words_ids=[[5]], max_new_tokens=2).sequences.shape == (1, 3)


def test_a_later_surgery_edits_the_graphs_inside_also_after_loading(tmp_path):
    model, session = looped("gpt2", "beams")
    session = nb.load(session.save(tmp_path))
    step = session.apply(S.fuse_activations())
    assert step.matched == op_types(session).count("FastGelu") == 3
    assert [group.count for group in step.diff.groups] == [3]
    assert session.parity(reference=model, max_new_tokens=3).finding == "rounding"
    assert session.preview(S.fuse_activations()).after["model"] is session.bundle["model"]
    session.apply(generation_loop(do_sample=True))
    assert op_types(session).count("Loop") == 1
    assert session.bundle.search.settings == {"do_sample": True}


def test_a_surgery_that_leaves_no_decoder_for_a_loop_is_refused():
    @S.define(promise="interface")
    def add_an_input(draft):
        import onnx_ir as ir

        draft.graph.inputs.append(ir.val("extra", ir.DataType.FLOAT, [1]))

    with pytest.raises(nb.Error, match=r"add_an_input cannot be applied inside.*'extra'"):
        looped("gpt2")[1].apply(add_an_input())


@pytest.mark.parametrize("form", ["greedy", "beams"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"opset": 18}),
        ("gpt2", {"layout": "monolith"}),
        ("t5", {"layout": "monolith"}),
        ("t5", {"layout": "merged"}),
    ],
    ids=str,
)
def test_works_in_every_layout(name, options, form):
    model, session = looped(name, form, **options)
    inputs = prompts_for(model, 3)
    found = session.generate(**inputs, max_new_tokens=5)
    assert_same_search(vars(found), plainly(model, inputs, max_new_tokens=5, **FORMS[form]))
