"""`extract` and `expose`."""

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from tests.models import altered, assert_close, batch, exported, prompts_for

FUSIONS = [S.fuse_activations(), S.fuse_norms(), S.pack_qkv(), S.fuse_linear()]


def session_on(name, surgeries=()):
    model, session = exported(name)
    for surgery in surgeries:
        session.apply(surgery)
    return model, session


def output_of(model, module, inputs):
    kept = []
    with model.get_submodule(module).register_forward_hook(lambda *call: kept.append(call[2])), torch.no_grad():
        model(**inputs)
    return (kept[0][0] if isinstance(kept[0], tuple) else kept[0]).numpy()


@pytest.mark.parametrize(
    ("name", "module"),
    [("gpt2", "transformer.h.1.mlp"), ("llama", "model.layers.2.mlp"), ("t5", "encoder.block.1.layer.1")],
)
def test_an_extracted_module_is_pytorchs_at_any_shape_also_once_saved(name, module, tmp_path):
    model, session = session_on(name, [S.extract(module)])
    loaded = nb.load(session.save(tmp_path))
    for shape in ((1, 1, 32), (3, 7, 32)):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        assert_close(loaded.run(hidden_states=x)["output"], model.get_submodule(module)(x).detach().numpy())
    assert session.parity(hidden_states=x).verdict.startswith("Matches PyTorch")
    assert session.sizes().total_bytes < 1.01 * sum(
        4 * each.numel() for each in model.get_submodule(module).parameters()
    )


@pytest.mark.parametrize("fusions", [[], FUSIONS], ids=["fresh", "fused"])
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gpt2", "transformer.h.0"),
        ("gpt2", "transformer.h.2"),
        ("gpt2", "transformer.wte"),
        ("llama", "model.layers.1"),
        ("llama", "model.layers.0.self_attn"),
        ("opt", "model.decoder.layers.1"),
        ("t5", "decoder.block.0"),
        ("whisper", "model.encoder.layers.1.final_layer_norm"),
    ],
)
def test_parity_compares_an_extracted_module_with_pytorchs(name, module, fusions):
    _, session = session_on(name, [*fusions, S.extract(module)])
    parity = session.parity(max_new_tokens=2)
    assert parity.verdict.startswith("Matches PyTorch")
    assert parity.outputs[0].name == "output"


def test_parity_of_an_extracted_module_fails_for_a_fault_in_it_and_for_no_other():
    model, session = session_on("gpt2", [S.extract("transformer.h.1.mlp"), S.fuse_activations()])
    inside, before = (altered(model, f"transformer.h.{n}.mlp.c_fc.weight", lambda w: w * 1.05) for n in (1, 0))
    assert not session.parity(reference=inside, max_new_tokens=2).ok
    assert session.parity(reference=before, max_new_tokens=2).ok


def test_a_module_is_extracted_from_the_prefill_graph_and_not_the_decode_graph():
    _, session = session_on("t5", [S.split_prefill(), S.extract("decoder.block.1.layer.1")])
    assert session.bundle["model"].graph.inputs[0].shape[1] != 1
    assert session.parity(max_new_tokens=2).verdict.startswith("Matches PyTorch")


def test_the_diff_of_an_extraction_names_what_is_left():
    step = exported("t5")[1].preview(S.extract("encoder.block.1.layer.1"))
    first, *ports = map(str, step.diff.groups)
    assert first == f"{step.diff.nodes_before - 5} nodes removed, and only one module kept, in encoder.block.1.layer.1"
    assert [port.split(" [")[0] for port in ports] == ["input hidden_states", "output output"]
    assert step.view()._repr_html_()


def test_a_module_of_another_tools_file_is_compared_with_the_whole_file(bare):
    step = bare(exported("gpt2")[1]).preview(S.extract("transformer.h.1"))
    assert step.parity().verdict.startswith("Matches transformer.h.1 in the whole graph: over 3 outputs")


def test_an_extracted_module_does_not_generate_but_can_be_optimized(tmp_path):
    _, session = session_on("gpt2", [S.extract("transformer.h.1.mlp")])
    for each in (session, nb.load(session.save(tmp_path))):
        with pytest.raises(nb.Error, match="extract"):
            each.generate("Hi")
    assert [step.surgery.name for step in session.optimize()] == ["fuse_activations"]


@pytest.mark.parametrize("fusions", [[], FUSIONS], ids=["fresh", "fused"])
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gpt2", "transformer.h.2"),
        ("gpt2", "transformer.h.0.attn"),
        ("llama", "model.layers.0"),
        ("llama", "model.layers.1.self_attn.k_proj"),
        ("llama", "lm_head"),
        ("t5", "encoder.block.0"),
    ],
)
def test_run_returns_an_exposed_module_under_its_path(name, module, fusions):
    model, session = session_on(name, [*fusions, S.expose(module)])
    inputs = batch(2, 5) | ({"decoder_input_ids": batch(2, 3)["input_ids"]} if name == "t5" else {})
    assert_close(session.run(**inputs)[module], output_of(model, module, inputs))
    arguments = {**prompts_for(model, 2), "max_new_tokens": 3}
    np.testing.assert_array_equal(session.generate(**arguments).sequences, model.generate(**arguments))


def test_a_value_keeps_its_name_through_a_fusion_and_can_be_exposed_by_it():
    name = "transformer.h.1.mlp.act/Mul_3_output_0"
    model, session = session_on("gpt2", [S.fuse_activations(), S.expose(name)])
    inputs = batch(2, 5)
    assert_close(session.run(**inputs)[name], output_of(model, "transformer.h.1.mlp.act", inputs))


@pytest.mark.parametrize(
    ("first", "surgery", "message"),
    [
        ([], S.extract("model.layers.1.mpl"), "Did you mean 'model.layers.1.mlp'"),
        ([], S.expose("model.layers.1.mpl"), "Did you mean 'model.layers.1.mlp'"),
        ([], S.extract(""), "Unknown module"),
        ([], S.extract("model.layers.1", part="encoder"), "Choose from: decoder"),
        ([S.pack_qkv()], S.extract("model.layers.1.self_attn.q_proj"), r"Extract model\.layers\.1\.self_attn, or undo"),
        ([S.fuse_linear()], S.expose("model.layers.1.mlp"), "fuse_linear has merged it"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unavailable_module_is_refused_with_advice(first, surgery, message):
    with pytest.raises(nb.Error, match=message):
        session_on("llama", first)[1].preview(surgery)
