"""Interface edits and hand edits on exports, which have roles, several graphs and a PyTorch model as the oracle."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from tests.models import batch, exported, logits_of, op_types, prompts_for

SHORT = {"max_new_tokens": 3}


def find_node(session, module, part="decoder", op_types=("MatMul", "Gemm")):
    return next(node for node in session.bundle[part].graph if module_of(node) == module and node.op_type in op_types)


def assert_generates_as_pytorch(model, session):
    prompts = {**prompts_for(model, 2), **SHORT}
    np.testing.assert_array_equal(session.generate(**prompts).sequences, model.generate(**prompts))


@pytest.mark.quick
def test_a_decoder_generates_and_passes_after_renames_and_casts_also_once_saved(tmp_path):
    model, session = exported("llama")
    session.apply(S.rename({"input_ids": "attention_mask", "attention_mask": "ids", "logits": "scores"}))
    session.apply(S.rename({"attention_mask": "ids", "ids": "mask"}))
    session.apply(S.cast_ports({"ids": np.int32, "mask": bool, "scores": np.float16}))
    loaded, ids = nb.load(session.save(tmp_path / "saved")), batch(2, 5)["input_ids"]
    for each in (session, loaded):
        assert_generates_as_pytorch(model, each)
        assert each.parity(reference=model, ids=ids, **SHORT).ok
        np.testing.assert_allclose(each.run(ids=ids)["scores"], logits_of(model, input_ids=ids), rtol=1e-3, atol=1e-4)
    assert session.parity(**SHORT).ok
    with pytest.raises(nb.Error, match="one input, under its new and its old name"):
        session.run(ids=ids, input_ids=ids)


def test_a_float16_cache_passes_and_does_not_hide_a_hand_edit():
    _, session = exported("llama")
    graph = session.bundle["decoder"].graph
    cache = [value.name for value in (*graph.inputs, *graph.outputs) if value.name.startswith(("past", "present"))]
    session.apply(S.cast_ports(dict.fromkeys(cache, "float16")))
    assert session.parity(**SHORT).ok
    weight = graph.initializers["model.norm.weight"].const_value.numpy()
    session.apply(S.set_constant("model.norm.weight", weight * 1.003))
    assert "step 2, set_constant" in session.parity(**SHORT).verdict


def test_an_encoder_decoder_is_edited_in_one_graph_or_in_both():
    model, session = exported("t5")
    with pytest.raises(nb.Error, match="part='encoder' or part='decoder'"):
        session.apply(S.insert_node("input_ids", "Abs"))
    session.apply(S.rename({"input_ids": "target"}, part="decoder"))
    session.apply(S.cast_ports({"input_ids": "int32", "target": "int32"}))
    assert_generates_as_pytorch(model, session)
    source, target = prompts_for(model, 2), batch(2, 3)["input_ids"]
    expected = logits_of(model, **source, decoder_input_ids=target)
    np.testing.assert_allclose(session.run(**source, target=target)["logits"], expected, atol=5e-5)


@pytest.mark.quick
def test_a_model_of_one_pass_takes_its_new_names_and_types():
    _, session = exported("bert")
    inputs, output = batch(2, 5), session.bundle["model"].graph.outputs[0].name
    expected = session.run(**inputs)[output]
    session.apply(S.rename({"input_ids": "attention_mask", "attention_mask": "input_ids", output: "result"}))
    session.apply(S.cast_ports({"attention_mask": "int32", "result": "float16"}))
    swapped = {"attention_mask": inputs["input_ids"], "input_ids": inputs["attention_mask"]}
    np.testing.assert_array_equal(session.run(**swapped)["result"], expected.astype(np.float16))
    assert session.parity(swapped).finding == session.parity().finding == "rounding"
    session.apply(S.insert_node("result", "Neg"))
    assert "step 3, insert_node" in session.parity().verdict


@pytest.mark.parametrize("later", [S.group_query_attention(), S.static_cache(slots=2)], ids=lambda each: each.name)
def test_attention_is_still_rewritten_behind_cast_inputs(later):
    _, session = exported("llama")
    session.apply(S.cast_ports({"input_ids": "int32", "attention_mask": "int32"}))
    assert session.apply(later).matched
    assert session.parity(**SHORT).ok


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_model_card_feeds_the_new_types_and_other_runtimes_refuse_them(name, tmp_path, monkeypatch):
    _, session = exported(name)
    session.apply(S.cast_ports({"input_ids": "int32", "attention_mask": bool}))
    monkeypatch.chdir(session.save(tmp_path / "saved"))
    program = (tmp_path / "saved/README.md").read_text().split("```python")[1].split("```")[0]
    assert "int32" in program
    exec(program, {})
    with pytest.raises(nb.Error, match="Undo cast_ports"):
        session.save(tmp_path / "other", target="optimum")


def test_float16_pixels_pass():
    _, session = exported("resnet")
    session.apply(S.cast_ports({"pixel_values": "float16"}))
    assert session.parity().finding == "rounding"


@pytest.mark.parametrize(
    ("first", "surgery", "reason"),
    [
        (None, S.cast_ports({"input_ids": "int8"}), "Choose int32 or int64"),
        (None, S.insert_node("logits", "ReduceMax", keepdims=0), "the code that runs this model depends on it"),
        (S.shared_buffer(), S.cast_ports({"present.0.key": "float16"}), "written in place"),
        (S.generation_loop(), S.rename({"input_ids": "ids"}), "Undo generation_loop first"),
    ],
    ids=["narrow ids", "another shape", "a shared buffer", "a single file"],
)
def test_what_could_not_run_is_refused(first, surgery, reason):
    _, session = exported("llama")
    if first:
        session.apply(first)
    with pytest.raises(nb.Error, match=reason):
        session.apply(surgery)


@pytest.mark.quick
def test_a_cut_is_fed_real_values_and_compared_with_the_verified_model(tmp_path):
    _, session = exported("llama")
    first, last = (find_node(session, f"model.layers.0.mlp.{name}_proj") for name in ("up", "down"))
    step = session.apply(S.cut([first.inputs[0].name], [last.outputs[0].name]))
    assert step.diff.view()
    session.apply(S.rename({first.inputs[0].name: "hidden"}))
    parity = session.parity(**SHORT)
    assert parity.finding == "rounding"
    assert "Before the cut: Matches PyTorch" in parity.verdict
    hidden = parity.test_case.feeds["hidden"]
    assert hidden.min() < 0 < hidden.max()
    assert session.parity(hidden=hidden * 2).ok
    assert nb.load(session.save(tmp_path / "saved")).run(hidden=hidden).keys() == {last.outputs[0].name}
    assert session.benchmark(repeats=1, **SHORT).rows[1].latency
    with pytest.raises(nb.Error, match=r"run\(\)"):
        session.generate("Hello")
    session.apply(S.insert_node(last.name, "Neg"))
    assert "step 3, insert_node" in session.parity(**SHORT).verdict


def test_a_cut_does_not_hide_an_earlier_fault():
    _, session = exported("llama")
    node = find_node(session, "model.layers.0.mlp.down_proj")
    session.apply(S.insert_node(node.inputs[0].name, "Neg"))
    session.apply(S.cut(outputs=[node.outputs[0].name]))
    assert "The model before the cut fails already" in session.parity(**SHORT).verdict


def test_an_extracted_module_is_followed_through_a_rename_and_a_cast():
    _, session = exported("llama")
    session.apply(S.extract("model.layers.0.mlp"))
    session.apply(S.rename({"hidden_states": "x", "output": "y"}))
    session.apply(S.cast_ports({"x": "float16"}))
    assert session.parity(**SHORT).ok
    session.apply(S.insert_node("y", "Neg"))
    assert not session.parity(**SHORT)


def test_a_hand_edit_leaves_all_that_optimize_needs():
    (_, plain), (_, edited) = exported("llama"), exported("llama")
    weight = edited.bundle["decoder"].graph.initializers["model.embed_tokens.weight"].const_value.numpy()
    for values in (weight * 2, weight):
        edited.apply(S.set_constant("model.embed_tokens.weight", values))
    assert [step.matched for step in edited.optimize()] == [step.matched for step in plain.optimize()]
    assert edited.parity(**SHORT).ok


@pytest.mark.parametrize(("name", "version"), [("llama", 17), ("bert", 14), ("gpt2", 24)])
def test_an_export_converts_to_another_opset(name, version):
    _, session = exported(name)
    modules = {module_of(node) for model in session.bundle.values() for node in model.graph}
    session.apply(S.convert_opset(version))
    assert ("Attention" in op_types(session)) == (version > 22)
    assert {module_of(node) for model in session.bundle.values() for node in model.graph} == modules
    assert session.parity(**(SHORT if name != "bert" else {})).finding == "rounding"


def test_keep_in_float32_revises_the_lossy_step_and_replays_the_later_ones():
    (_, session), (_, direct) = exported("llama"), exported("llama")
    module = "model.layers.0.mlp.down_proj"
    for each, exclude in ((session, ["lm_head"]), (direct, ["lm_head", module])):
        each.apply(S.quantize_weights(bits=8, exclude=exclude))
        each.apply(S.rename({"logits": "scores"}))
    session.keep_in_float32(find_node(session, module, op_types=["MatMulNBits"]).name)
    assert [step.surgery.name for step in session.history] == ["quantize_weights", "rename"]
    assert not nb.diff(session, direct)
    with pytest.raises(nb.Error, match="No lossy step of this session has changed"):
        session.keep_in_float32(module)


def test_keep_in_float32_leaves_the_other_choices_of_quantize_dynamic():
    _, session = exported("llama")
    session.apply(S.quantize_dynamic())
    before = op_types(session)
    session.keep_in_float32(next(module_of(n) for n in session.bundle["decoder"].graph if n.op_type == "MatMulInteger"))
    assert op_types(session).count("MatMulNBits") == before.count("MatMulNBits")
    assert op_types(session).count("MatMulInteger") == before.count("MatMulInteger") - 1
