import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of
from tests.models import altered, assert_close, batch, exported, logits_of, op_types
from tests.surgery.attention.cases import nodes_of, opened

GQA = "GroupQueryAttention"


def settings_of(node):
    return {name: attribute.value for name, attribute in node.attributes.items()}


@pytest.mark.parametrize("name", ["t5", "trocr", "whisper"])
def test_multi_head_attention_takes_encoder_self_and_cross_attention(name):
    _, session = opened(name, S.multi_head_attention())
    assert op_types(session).count("MultiHeadAttention") == 9
    assert {"Attention", "Softmax"}.isdisjoint(op_types(session))


def test_the_kernel_replaces_the_plumbing_and_stays_in_its_module():
    _, session = opened("gpt2", S.multi_head_attention())
    kernels = nodes_of(session, "MultiHeadAttention")
    assert list(map(module_of, kernels)) == [f"transformer.h.{layer}.attn" for layer in range(3)]
    assert [module_of(node) for node in nodes_of(session, "Transpose")] == ["lm_head"]


def test_group_query_attention_takes_the_heads_and_the_window_and_leaves_the_rotation():
    _, session = opened("wide", S.group_query_attention())
    for node in nodes_of(session, GQA):
        assert settings_of(node).items() >= {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 8}.items()
        assert "do_rotary" not in settings_of(node)
    assert [op_types(session).count(op_type) for op_type in (GQA, "RotaryEmbedding")] == [2, 4]


def test_without_a_rotation_it_reads_the_packed_projections():
    _, session = opened("opt", S.group_query_attention())
    assert [node.inputs[1:3] for node in nodes_of(session, GQA)] == [(None, None)] * 3


def test_a_partial_rotation_becomes_one_node():
    _, session = opened("partial", S.group_query_attention())
    assert [settings_of(node)["rotary_embedding_dim"] for node in nodes_of(session, "RotaryEmbedding")] == [16] * 4


def test_the_rotation_follows_any_positions_beyond_the_declared_ones():
    model, session = opened("wide", S.group_query_attention())
    inputs = {**batch(2, 4), "position_ids": batch(2, 4, seed=1)["input_ids"] + 100}
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))


def test_a_head_size_that_the_kernel_refuses_is_explained_and_nothing_changes():
    step = opened("alibi")[1].preview(S.group_query_attention())
    assert (step.matched, bool(step.diff), len(step.skipped)) == (0, False, 2)
    assert step.skipped[0].module == "transformer.h.0.self_attention"
    assert "head size is 4, and ONNX Runtime needs a multiple of 8" in step.skipped[0].reason


def test_attention_whose_weights_are_an_output_stays():
    _, session = opened("whisper", S.output_cross_attention())
    step = session.preview(S.multi_head_attention())
    assert (step.matched, {skip.reason for skip in step.skipped}) == (6, {"its attention weights are an output"})


def test_a_mask_that_shows_the_future_is_no_case_for_a_causal_kernel():
    @S.define
    def see_everything(draft):
        for node in draft.nodes("LessOrEqual"):
            node.replace_input_with(
                0, draft.add("Mul", [node.inputs[0], draft.constant("zero", 0)], beside=node).outputs[0]
            )

    step = opened("gpt2", see_everything())[1].preview(S.group_query_attention())
    assert (step.matched, {skip.reason for skip in step.skipped}) == (0, {"it is not causal"})


@pytest.mark.parametrize("mask", ["", ", padding", "causal"])
def test_a_file_from_another_tool_with_a_broadcast_or_causal_mask(mask, tmp_path):
    call = "Attention <is_causal = 1> (q, k, v)" if mask == "causal" else f"Attention(q, k, v{mask})"
    text = f"""<ir_version: 10, opset_import: ["": 23]>
        g (float[b, 4, s, 6] q, float[b, 2, s, 6] k, float[b, 2, s, 6] v, bool[b, 1, 1, s] keys)
        => (float[b, 4, s, 6] y)
        <float[b, 1, 1, s] padding>
        {{ zero = Constant <value_float = 0.0> ()
           hidden = Constant <value_float = -10000.0> ()
           padding = Where(keys, zero, hidden)
           y = {call} }}"""
    ir.save(ir.from_onnx_text(text), tmp_path / "model.onnx")
    session, random = nb.load(tmp_path / "model.onnx"), np.random.default_rng(0)
    q, k, v = (random.normal(size=(2, heads, 5, 6)).astype(np.float32) for heads in (4, 2, 2))
    keys = (np.arange(5) < [[5], [3]])[:, None, None]
    visible = {"": True, ", padding": keys, "causal": np.tri(5, dtype=bool)}[mask]
    weights = np.exp(q @ k.repeat(2, axis=1).swapaxes(2, 3) / np.sqrt(6)) * visible
    assert session.apply(S.multi_head_attention()).matched == 1
    assert_close(
        session.run(q=q, k=k, v=v, keys=keys)["y"], weights / weights.sum(-1, keepdims=True) @ v.repeat(2, axis=1)
    )


def test_a_shard_computes_its_own_heads():
    """Each shard has half of the heads. With the other half of `o_proj` zeroed, PyTorch computes the same."""

    @S.define
    def first_shard(draft):
        draft.allow_load_failure()
        for name in list(draft.graph.initializers):
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight")):
                draft.set_weight(name, np.split(draft.weight(name), 2, axis=int("o_proj" not in name))[0])

    model, session = exported("mistral")
    session.apply(first_shard())
    step = session.apply(S.group_query_attention(world_size=2))
    assert (step.matched, step.skipped, step.notes) == (3, [], [])
    assert {(each["num_heads"], each["kv_num_heads"]) for each in map(settings_of, nodes_of(session, GQA))} == {(2, 1)}
    for layer in range(3):
        model = altered(model, f"model.layers.{layer}.self_attn.o_proj.weight", lambda w: w * (torch.arange(32) < 16))
    assert_close(session.run(**batch(2, 11))["logits"], logits_of(model, **batch(2, 11)))


def test_a_world_size_that_does_not_fit_the_graph_is_pointed_out():
    _, session = opened("llama")
    step = session.preview(S.group_query_attention(world_size=2))
    assert ("rewrote 3 of 3" in str(step), str(step).count("still hold all 4 heads")) == (True, 1)
    with pytest.raises(nb.Error, match="does not divide the 4 query heads and 2 key heads"):
        session.preview(S.group_query_attention(world_size=4))
    with pytest.raises(nb.Error, match="world_size=0"):
        S.group_query_attention(world_size=0)


@pytest.mark.parametrize(("name", "count"), [("bert", 3), ("clip", 6), ("sam", 9), ("mgp-str", 3)])
def test_multi_head_attention_in_models_that_generate_nothing(name, count):
    _, session = opened(name, S.multi_head_attention())
    assert (op_types(session).count("MultiHeadAttention"), session.parity().finding) == (count, "rounding")
