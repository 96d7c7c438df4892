"""`fuse_linear`, `pack_qkv` and `pad_vocab`."""

import numpy as np
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import home_of, module_of
from tests.models import assert_close, batch, exported, logits_of, op_types, size_of

WEIGHTS = (
    "<float[2, 3] w = {1, -2, 3, -4, 5, -6}, float[3] bias = {0.5, -9, 2}, float[2, 1, 3] tall = {1, 2, 3, 4, 5, 6}>"
)


def products(session, module):
    nodes = (node for model in session.bundle.values() for node in model.graph)
    return [node for node in nodes if module_of(node) == module and node.op_type in ("MatMul", "Gemm", "FusedGemm")]


@pytest.mark.parametrize(
    ("after", "kernel", "adds"),
    [
        ("y = Add(p, bias)", "Gemm", 0),
        ("y = Add(other, p)", "Gemm", 0),
        ("y = Relu(p)", "FusedGemm", 0),
        ("q = Add(bias, p)\n y = Relu(q)", "FusedGemm", 0),
        ("q = Add(p, other)\n y = Relu(q)", "FusedGemm", 0),
        ("q = Add(p, bias)\n y = Add(q, other)", "Gemm", 1),
        ("y = Add(p, row)", "MatMul", 1),
        ("y = Add(p, tall)", "MatMul", 1),
        ("y = Add(p, p)", "MatMul", 1),
        ("q = Relu(p)\n y = Add(p, q)", "MatMul", 1),
    ],
)
def test_what_follows_a_product_is_folded_as_far_as_a_kernel_goes(load, after, kernel, adds):
    signature = f"(float[b, n, 2] x, float[b, n, 3] other, float[1, n, 3] row) => (float[b, n, 3] y) {WEIGHTS}"
    session = load(signature, f"p = MatMul(x, w)\n {after}")
    step = session.apply(S.fuse_linear())
    assert (kernel in op_types(session), op_types(session).count("Add")) == (True, adds)
    assert (step.matched, len(step.skipped)) == ((0, 1) if kernel == "MatMul" else (1, 0))
    x = np.random.default_rng(0).normal(size=(2, 5, 2))
    assert step.parity(x=x).finding == "rounding"


def test_opt_gets_its_biases_and_relus_and_keeps_the_names_of_its_weights():
    _, session = exported("opt")
    step = session.apply(S.fuse_linear())
    (first,) = products(session, "model.decoder.layers.1.fc1")
    assert (first.op_type, first.inputs[1].name) == ("FusedGemm", "model.decoder.layers.1.fc1.weight")
    assert "Relu" not in op_types(session)
    assert "Gemm, Relu -> FusedGemm, in model.decoder.layers.*.fc1, x3" in str(step)


def test_a_residual_goes_to_the_fusion_that_comes_first():
    _, session = exported("llama")
    assert (session.preview(S.fuse_linear()).matched, session.apply(S.fuse_norms()).matched) == (6, 6)
    assert session.preview(S.fuse_linear()).matched == 0


def test_a_residual_add_and_its_product_are_one_entry_of_the_diff():
    step = exported("llama")[1].preview(S.fuse_linear())
    assert [group.summary.split(" -> ")[0] for group in step.diff.groups] == ["MatMul, Add"] * 3
    assert str(step).count("Left alone") == 1


@pytest.mark.parametrize("first", [[], [S.fuse_linear()]], ids=["MatMul", "Gemm"])
def test_the_packed_weight_is_the_three_side_by_side_and_a_missing_bias_is_zero(first):
    model, session = exported("whisper")
    for surgery in (*first, S.pack_qkv()):
        step = session.apply(surgery)
    path = "model.decoder.layers.1.self_attn"
    attention, graph = model.get_submodule(path), session.bundle["decoder"].graph
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    weight, bias = (graph.initializers[f"{path}.q_proj+k_proj+v_proj.{kind}"] for kind in ("weight", "bias"))
    np.testing.assert_array_equal(weight.const_value, np.hstack([layer.weight.detach().T for layer in layers]))
    np.testing.assert_array_equal(
        bias.const_value, np.hstack([layers[0].bias.detach(), np.zeros(32), layers[2].bias.detach()])
    )
    (split,) = (node for node in graph if node.op_type == "Split" and module_of(node) == path)
    assert [home_of(value) for value in split.outputs] == [f"{path}.{name}_proj" for name in "qkv"]
    assert "6 of 9" in str(step)
    assert {skip.module for skip in step.skipped} == {f"model.decoder.layers.{n}.encoder_attn" for n in range(3)}


@pytest.mark.parametrize("options", [{}, {"opset": 18}], ids=str)
def test_grouped_heads_are_packed_as_one_group_of_the_diff(options):
    step = exported("llama", **options)[1].preview(S.pack_qkv())
    (group,) = step.diff.groups
    assert (group.module, group.count) == ("model.layers.*.self_attn", 3)


def test_a_projection_whose_weight_another_layer_reads_is_not_packed(load):
    weights = ", ".join(f"float[2, 2] w{name} = {{{n}, 2, 3, 4}}" for n, name in enumerate("qkv"))
    body = "\n".join(f"{name} = MatMul(x, w{name})" for name in "qkv")
    body += "\n t = Transpose<perm = [0, 2, 1]>(k)\n s = MatMul(q, t)\n p = Softmax(s)\n m = MatMul(p, v)\n"
    signature = f"(float[b, n, 2] x) => (float[b, n, 2] y) <{weights}>"
    packed = load(signature, body + "y = Neg(m)", opset=11).preview(S.pack_qkv())
    assert (packed.matched, packed.parity().finding) == (1, "rounding")
    assert "stored twice" in load(signature, body + "y = MatMul(m, wv)").preview(S.pack_qkv()).skipped[0].reason


@pytest.mark.parametrize(("name", "shape"), [("gpt2", (264, 32)), ("mistral", (32, 264))])
def test_the_padded_vocabulary_never_shows_in_the_logits(name, shape):
    model, session = exported(name)
    session.apply(S.pad_vocab())
    (product,) = products(session, "lm_head")
    assert product.outputs[0].shape[-1] == 264
    assert shape in [value.shape.numpy() for value in session.bundle["decoder"].graph.initializers.values()]
    inputs = batch(2, 5)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))


def test_an_embedding_tied_across_parts_is_still_saved_once(tmp_path):
    _, session = exported("t5")
    before = size_of(session.save(tmp_path))
    session.apply(S.pad_vocab(multiple=64))
    assert session.sizes().wasted_bytes == 0
    assert size_of(session.save(tmp_path)) - before == pytest.approx((320 - 259) * 32 * 4, abs=1000)


def test_a_multiple_must_be_positive():
    with pytest.raises(nb.Error, match="multiple=0"):
        S.pad_vocab(multiple=0)
