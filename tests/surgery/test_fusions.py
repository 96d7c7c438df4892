import numpy as np
import pytest
from transformers.activations import ACT2FN

import nbtools as nb
from nbtools import surgery as S
from nbtools.models.common.tiny import build_tiny_decoder
from tests.models import assert_close, batch, exported, logits_of, op_types


def test_gelu_is_one_group_by_module():
    step = exported("gpt2")[1].preview(S.fuse_activations())
    assert list(map(str, step.diff.groups)) == ["8 nodes -> FastGelu, in transformer.h.*.mlp.act, x3"]


def test_every_spelling_of_an_activation_is_recognised_and_others_are_left():
    names = ["gelu", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "silu", "tanh"]
    model = build_tiny_decoder("gpt2", num_hidden_layers=len(names))
    for block, name in zip(model.transformer.h, names, strict=True):
        block.mlp.act = ACT2FN[name]
    session = nb.export(model, opset=18)
    step = session.apply(S.fuse_activations())
    assert [op for op in op_types(session) if "Gelu" in op] == [
        "Gelu",
        "FastGelu",
        "FastGelu",
        "QuickGelu",
        "QuickGelu",
    ]
    assert [skip.module for skip in step.skipped] == ["transformer.h.5.mlp.act"]
    assert session.parity().finding == "rounding"


def test_a_lookalike_with_another_constant_is_left(load):
    body = "a = Mul(x, k)\n b = Sigmoid(a)\n y = Mul(x, b)"
    assert load("(float[4] x) => (float[4] y) <float k = {1.702}>", body).preview(S.fuse_activations()).matched == 1
    assert load("(float[4] x) => (float[4] y) <float k = {1.7}>", body).preview(S.fuse_activations()).matched == 0


@pytest.mark.parametrize("opset", [{}, {"opset": 18}], ids=str)
def test_every_norm_after_a_residual_add_is_fused(opset):
    _, gpt2 = exported("gpt2", **opset)
    _, llama = exported("llama", **opset)
    gpt2.apply(S.fuse_norms())
    llama.apply(S.fuse_norms())
    assert op_types(gpt2).count("SkipLayerNormalization") == 7
    assert op_types(llama).count("SkipSimplifiedLayerNormalization") == 6
    # The first norm has no add before it, and opset 18 has no RMSNormalization.
    assert op_types(llama).count("ReduceMean") == (1 if opset else 0)


def test_the_first_norm_of_llama_says_why_it_was_left():
    step = exported("llama")[1].preview(S.fuse_norms())
    assert [skip.module for skip in step.skipped] == ["model.layers.0.input_layernorm"]
    assert "6 of 7" in str(step)


SPELLED_OUT = """
    total = Add(x, other)
    mean = ReduceMean<axes = [{axis}]>(total)
    centred = Sub(total, mean)
    square = Pow(centred, two)
    variance = ReduceMean<axes = [{axis}]>(square)
    safe = Add(variance, epsilon)
    deviation = Sqrt(safe)
    unit = Div(centred, deviation)
    scaled = Mul(unit, scale)
    y = Add(scaled, bias)
"""
CONSTANTS = "<float two = {2}, float epsilon = {0.001}, float[3] scale = {1, 2, 3}, float[3] bias = {4, 5, 6}>"


@pytest.mark.parametrize(
    ("other", "axis", "opset", "left"),
    [
        ("b, n, 3", -1, 11, ["SkipLayerNormalization"]),
        ("3", -1, 17, ["Add", "LayerNormalization"]),
        ("3", -1, 13, None),
        ("b, n, 3", 1, 11, None),
    ],
)
def test_a_spelled_out_layer_norm_in_an_old_file(load, other, axis, opset, left):
    signature = f"(float[b, n, 3] x, float[{other}] other) => (float[b, n, 3] y, float[b, n, 3] total) {CONSTANTS}"
    session = load(signature, SPELLED_OUT.format(axis=axis), opset=opset)
    before = op_types(session)
    step = session.apply(S.fuse_norms())
    assert op_types(session) == (left or before)
    assert step.parity().finding == "rounding"


@pytest.mark.parametrize("options", [{}, {"opset": 18}], ids=str)
def test_a_file_with_no_shapes_has_its_residual_adds_fused_too(bare, options):
    session = bare(exported("gpt2", **options)[1])
    step = session.apply(S.fuse_norms())
    assert step.matched == op_types(session).count("SkipLayerNormalization") == 7
    assert step.parity().finding == "rounding"


def test_an_add_whose_shapes_cannot_be_inferred_counts_as_a_miss(load):
    signature = f"(float[b, n, 3] x) => (float[b, n, 3] y) {CONSTANTS}"
    session = load(signature, "other = custom.Unknown(x)" + SPELLED_OUT.format(axis=-1), opset=11)
    step = session.apply(S.fuse_norms())
    assert "LayerNormalization" not in op_types(session)
    assert "0 of 1" in str(step)
    assert "shapes around its add are not known" in step.skipped[0].reason


def test_the_older_exporters_rms_norm_is_found_between_its_casts(load):
    body = """
        total = Add(x, other)
        wide = Cast<to = 1>(total)
        square = Pow(wide, two)
        variance = ReduceMean<axes = [-1]>(square)
        safe = Add(variance, epsilon)
        deviation = Sqrt(safe)
        one = Constant<value = float {1}>()
        inverse = Div(one, deviation)
        unit = Mul(wide, inverse)
        narrow = Cast<to = 1>(unit)
        y = Mul(scale, narrow)
    """
    session = load(f"(float[b, n, 3] x, float[b, n, 3] other) => (float[b, n, 3] y) {CONSTANTS}", body, opset=14)
    assert session.apply(S.fuse_norms()).parity().finding == "rounding"
    assert op_types(session) == ["SkipSimplifiedLayerNormalization"]


def test_the_reshape_between_opts_add_and_norm_is_no_obstacle():
    assert "7 of 7" in str(exported("opt")[1].preview(S.fuse_norms()))


def test_optional_last_token_logits_keep_run_whole_and_can_then_be_fixed():
    model, session = exported("bart")
    inputs = {**batch(2, 5), "decoder_input_ids": batch(2, 4)["input_ids"]}
    expected = logits_of(model, **inputs)
    for surgery in (S.fuse_linear(), S.pad_vocab(), S.last_token_logits(optional=True)):
        session.apply(surgery)
    assert_close(session.run(**inputs)["logits"], expected)
    session.apply(S.last_token_logits())
    assert_close(session.run(**inputs)["logits"], expected[:, -1:])
    assert "logits_to_keep" not in [value.name for value in session.bundle["decoder"].graph.inputs]


def test_last_token_logits_are_the_last_row_and_generate_the_same():
    model, session = exported("llama")
    session.apply(S.last_token_logits())
    inputs = batch(3, 6, padded=True)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs)[:, -1:])
    arguments = {**inputs, "num_beams": 2, "max_new_tokens": 6}
    np.testing.assert_array_equal(session.generate(**arguments).sequences, model.generate(**arguments))
    (projection,) = [node for node in session.bundle["decoder"].graph if node.name == "lm_head/MatMul"]
    assert projection.inputs[0].producer().op_type == "GatherND"
