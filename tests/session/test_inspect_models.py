"""`s.inspect` on exports: values and attention weights against PyTorch's, and the steps of a generation."""

import copy

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from tests.graph.texts import open_session, parse
from tests.models import altered, assert_close, batch, build_tiny, exported, logits_of

TEXT = "Once upon a time"
FUSED = [S.pack_qkv(), S.group_query_attention()]


def run_eagerly(model, **inputs):
    eager = copy.deepcopy(model).eval()
    eager.set_attn_implementation("eager")
    with torch.no_grad():
        return eager(**inputs, output_attentions=True, output_hidden_states=True)


def apply_all(name, surgeries, **options):
    model, session = exported(name, **options)
    for surgery in surgeries:
        assert session.apply(surgery).matched
    return model, session


def find_node(session, op_type, module, part="decoder"):
    nodes = session.bundle[part].graph.all_nodes()
    return [node for node in nodes if node.op_type == op_type and node.metadata_props["nbtools.module"] == module][-1]


@pytest.mark.quick
def test_a_prompt_gives_its_prefill_with_every_position():
    model, session = apply_all("gpt2", [S.last_token_logits(optional=True)])
    values, ids = session.inspect(TEXT), session.processor(TEXT, return_tensors="pt").input_ids
    expected = run_eagerly(model, input_ids=ids)
    assert_close(values["logits"], expected.logits.numpy())
    normed = find_node(session, "LayerNormalization", "transformer.ln_f").outputs[0]
    assert_close(values[normed.name], expected.hidden_states[-1].numpy())
    assert len(values.steps) == 1
    assert values.steps[0] is values
    assert values.map_value(normed).row_labels == values.step.tokens == tuple(TEXT)
    assert values.source == repr(TEXT)
    assert_close(session.inspect(input_ids=ids)["logits"], expected.logits.numpy())
    assert "built-in" in session.inspect().source


def test_an_axis_that_is_as_long_as_the_text_by_chance_gets_no_tokens():
    model, session = exported("gpt2")
    text = "abcdefgh" * (model.config.n_embd // 8)
    heat_map = session.inspect(text).map_value(find_node(session, "LayerNormalization", "transformer.ln_f").outputs[0])
    assert heat_map.row_labels == tuple(text)
    assert heat_map.column_labels == tuple(map(str, range(len(text))))


@pytest.mark.quick(name=["gpt2"])
@pytest.mark.parametrize(
    ("name", "surgeries", "options", "capacity"),
    [
        ("gpt2", [], {}, None),
        ("gpt2", [], {"layout": "monolith"}, None),
        ("gpt2", [S.multi_head_attention()], {}, None),
        ("gpt2", [S.indirect_cache()], {}, 20),
        ("gpt2", [S.indirect_cache("DecoderMaskedMultiHeadAttention")], {}, 20),
        ("gpt2", [S.static_cache(max_length=24)], {}, 24),
        ("gpt2", [S.generation_loop()], {}, None),
        ("llama", FUSED, {}, None),
        ("llama", [*FUSED, S.shared_buffer(max_length=32)], {}, 32),
        ("mistral", [*FUSED, S.shared_buffer(max_length=32)], {}, 32),
    ],
    ids=lambda each: "+".join(surgery.name for surgery in each) if isinstance(each, list) else str(each),
)
def test_each_step_of_a_generation_is_pytorchs_in_every_cache_layout(name, surgeries, options, capacity):
    model, session = apply_all(name, surgeries, **options)
    text, length = "abab" * 4, 16
    steps = session.inspect(text, max_new_tokens=4, min_new_tokens=4).steps
    ids = model.eval().generate(**session.processor(text, return_tensors="pt"), max_new_tokens=4, min_new_tokens=4)
    expected = run_eagerly(model, input_ids=ids)
    assert [each.step.label for each in steps] == ["prefill", "decode step 1", "decode step 2", "decode step 3"]
    assert steps[-1].step.cache_capacity == capacity
    module = "transformer.h.1.attn" if name == "gpt2" else "model.layers.1.self_attn"
    # From the last to the first, since a buffer has been written over by then.
    for end, values in reversed(list(enumerate(steps, length))):
        start = end - values.step.new_tokens
        assert start == (0 if options or end == length else end - 1)
        assert values.step.cache_length == (None if options else end)
        assert values.step.tokens == tuple(session.processor.decode([token]) for token in ids[0, :end])
        assert_close(values["logits"][0, -1], expected.logits[0, end - 1].numpy())
        weights = values.attention(module)[0]
        assert_close(weights[..., :end], expected.attentions[1][0, :, start:end, :end].numpy())
        assert not weights[..., end:].any()
    if surgeries:
        assert max(steps[-1].compute_overlay("error").by_node.values()) < 1e-4
    assert sum(steps[-1].compute_overlay("time").by_node.values()) > 0
    assert "decode step 3" in repr(steps[0])


@pytest.mark.parametrize("past", [0, 15])
def test_attention_of_a_kernel_with_packed_inputs_its_own_rotary_embedding_and_a_window(past):
    """That is the form in which other tools write `GroupQueryAttention`."""
    model, ids = build_tiny("mistral").eval(), batch(1, 20)["input_ids"]
    config, layer, expected = model.config, model.model.layers[0], run_eagerly(model, input_ids=ids)
    assert config.sliding_window < 15
    with torch.no_grad():
        states, attention = layer.input_layernorm(expected.hidden_states[0]), layer.self_attn
        packed = torch.cat([each(states) for each in (attention.q_proj, attention.k_proj, attention.v_proj)], -1)
        cos, sin = (each[0].chunk(2, -1)[0].numpy() for each in model.model.rotary_emb(states, torch.arange(20)[None]))
    text = f"""g (float[] x, float[] keys, float[] values, int32[] last, int32 total)
        => (float[] y, float[] k, float[] v) {{
        y, k, v = com.microsoft.GroupQueryAttention<
            num_heads = {config.num_attention_heads}, kv_num_heads = {config.num_key_value_heads},
            do_rotary = 1, local_window_size = {config.sliding_window}
        >(x, , , keys, values, last, total, cos, sin)
    }}"""
    # The kernel rotates only heads of 16 numbers or more, so each is filled up with zeros.
    size, wide = attention.head_dim, max(16, attention.head_dim)
    halves = np.pad(packed.numpy().reshape(1, 20, -1, 2, size // 2), [(0, 0)] * 4 + [(0, (wide - size) // 2)])
    halves[:, :, : config.num_attention_heads] *= np.sqrt(wide / size)
    cos, sin = (np.pad(each, [(0, 0), (0, (wide - size) // 2)]) for each in (cos, sin))
    session, x = open_session(parse(text, cos=cos, sin=sin)), halves.reshape(1, 20, -1)
    cache = dict.fromkeys(("keys", "values"), np.zeros((1, config.num_key_value_heads, 24, wide)))
    if past:
        earlier = session.run(x=x[:, :past], last=[past - 1], total=past, **cache)
        cache = {"keys": earlier["k"], "values": earlier["v"]}
    weights = session.inspect(x=x[:, past:], last=[19], total=20, **cache).attention("y")
    assert_close(weights, expected.attentions[0][:, :, past:].numpy())


@pytest.mark.parametrize(
    "surgery",
    [S.quantize_weights(), S.quantize_weights(bits=4), S.quantize_dynamic(exclude=[])],
    ids=["8 bits", "4 bits", "dynamic"],
)
def test_a_quantized_model_gives_what_it_gives_in_a_whole_session(surgery):
    _, session = apply_all("gpt2", [surgery])
    assert_close(session.inspect(**batch(1, 5))["logits"], session.run(**batch(1, 5))["logits"])


def test_so_does_a_quantized_model_inside_a_loop(tmp_path):
    _, session = apply_all("gpt2", [S.quantize_weights(), S.generation_loop()])
    plain = nb.load(session.save(tmp_path / "model.onnx"))
    feeds = {"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]], "max_new_tokens": 6}
    assert plain.inspect(feeds)["sequences"].tolist() == plain.run(**feeds)["sequences"].tolist()


def test_a_cache_that_is_passed_in_and_a_generation_without_one():
    _, session = exported("gpt2")
    cache = session.run(input_ids=[[70, 71]], use_cache=True)["cache"]
    step = session.inspect(input_ids=[[72]], cache=cache).step
    assert (step.tokens, step.cache_length) == (("(cached)", "(cached)", session.processor.decode([72])), 3)
    steps = session.inspect(TEXT, use_cache=False, max_new_tokens=2).steps
    assert [each.step.label for each in steps] == ["prefill", "decode step 1"]


def test_the_overlay_of_a_single_file_is_on_the_graphs_inside(tmp_path):
    _, session = apply_all("gpt2", [S.generation_loop()])
    view = session.view(overlay="flops")
    assert view.overlay.fold_nodes(view.region.graph) == view.overlay.by_module[""]
    with pytest.raises(nb.Error, match="inside a single file"):
        session.view().set_overlay("flops")
    assert nb.view(session.save(tmp_path / "model.onnx"), overlay="time").overlay.by_module["lm_head"] > 0


@pytest.mark.parametrize("surgeries", [[], FUSED], ids=["standard", "fused"])
def test_attention_of_a_padded_batch_has_each_rows_tokens(surgeries):
    model, session = apply_all("llama", surgeries)
    inputs = batch(2, 11, padded=True)
    values, expected = session.inspect(**inputs), run_eagerly(model, **inputs).attentions[0][1, 2, 1:].numpy()
    node = find_node(session, "GroupQueryAttention" if surgeries else "Attention", "model.layers.0.self_attn")
    heat_map = values.map_attention(node, (1, 2))
    assert_close(heat_map.cells[1:], expected)
    tokens = tuple(session.processor.decode([token]) for token in inputs["input_ids"][1])
    assert (heat_map.row_labels, heat_map.column_labels, heat_map.index_names) == (tokens, tokens, ("batch", "head"))
    assert values.map_attention(find_node(session, "MatMul", "model.layers.0.mlp.down_proj")) is None
    with pytest.raises(nb.Error, match="holds 3 attentions"):
        values.attention("model.layers")


def test_attention_of_a_spelled_out_softmax():
    model, session = exported("llama", opset=18)
    inputs = batch(2, 7)
    values = session.inspect(**inputs)
    assert find_node(session, "Softmax", "model.layers.1.self_attn")
    assert_close(values.attention("model.layers.1"), run_eagerly(model, **inputs).attentions[1].numpy())


@pytest.mark.parametrize("options", [{}, {"layout": "merged"}], ids=str)
def test_an_encoder_decoder_has_both_graphs_at_every_step(options):
    model, session = exported("t5", **options)
    # As many tokens on both sides, so that only the names of the axes tell them apart.
    inputs = session.processor("xyz", return_tensors="pt", add_special_tokens=False)
    last = session.inspect(**inputs, max_new_tokens=3, min_new_tokens=3).steps[-1]
    ids = model.eval().generate(**inputs, max_new_tokens=3, min_new_tokens=3)
    expected = run_eagerly(model, **inputs, decoder_input_ids=ids[:, :3])
    assert_close(last["last_hidden_state"], expected.encoder_last_hidden_state.numpy())
    assert last["input_ids"].tolist() == last["encoder/input_ids"].tolist() == inputs.input_ids.tolist()
    assert last["decoder/input_ids"].tolist() == ids[:, 2:3].tolist()
    heat_map = last.map_attention(find_node(session, "Attention", "decoder.block.1.layer.1.EncDecAttention"), (0, 1))
    assert_close(heat_map.cells, expected.cross_attentions[1][0, 1, 2:].numpy())
    assert heat_map.column_labels == tuple("xyz")
    # Its position buckets take the logarithm of 0, and drop the result.
    assert last.locate() is None


def test_each_beam_has_the_tokens_that_its_logits_follow():
    model, session = apply_all("gpt2", [S.indirect_cache()])
    last = session.inspect(TEXT, num_beams=3, max_new_tokens=5).steps[-1]
    node, ids = find_node(session, "MultiHeadAttention", "transformer.h.0.attn"), last._step.tokens
    assert len(set(map(tuple, ids))) == 3
    assert_close(last["logits"][:, -1], logits_of(model.eval(), input_ids=torch.tensor(ids))[:, -1])
    assert last.map_attention(node, (2,)).column_labels == tuple(session.processor.decode([each]) for each in ids[2])


@pytest.mark.parametrize("name", ["resnet", "clip", "whisper", "musicgen", "qwen2_audio"])
def test_every_kind_of_model_gives_every_value(name):
    _, session = exported(name)
    values = session.inspect()
    for part, model in session.bundle.items():
        for value in (value for node in model.graph for value in node.outputs if value.name):
            assert values[f"{part}/{value.name}"].dtype == value.dtype.numpy()
    assert "built-in" in repr(values)


def test_a_renamed_and_cast_input_is_inspected_as_it_is_now():
    model, session = apply_all("bert", [S.rename({"input_ids": "ids"}), S.cast_ports({"ids": "int32"})])
    inputs = batch(1, 6)
    values = session.inspect(ids=inputs["input_ids"])
    assert values["ids"].dtype == np.int32
    assert_close(values["last_hidden_state"], run_eagerly(model, **inputs).last_hidden_state.numpy())
    assert len(values.step.tokens) == 6
    assert max(values.compute_overlay("error").by_node.values()) == 0


def test_with_no_steps_the_error_is_against_pytorch():
    model, session = exported("gpt2")
    assert max(session.view(overlay="error").overlay.by_node.values()) < 1e-4
    other = altered(model, "transformer.h.1.mlp.c_fc.weight", lambda weight: weight * 1.05)
    for values in session.inspect(TEXT, reference=other, max_new_tokens=2).steps:
        errors = values.compute_overlay("error").by_module
        assert max(errors["transformer.h.0"], errors["transformer.h.1.attn"]) < 1e-4
        assert errors["transformer.h.1.mlp.c_fc"] == pytest.approx(0.05, rel=0.3)


def test_the_reference_is_fed_the_tokens_that_a_damaged_graph_chose():
    _, session = exported("gpt2")
    before = session.inspect(TEXT, max_new_tokens=4).steps[-1].step.tokens
    weight = session.inspect(TEXT)["transformer.h.1.mlp.c_proj.weight"]
    step = session.apply(S.set_constant("transformer.h.1.mlp.c_proj.weight", weight * -9))
    last = session.inspect(TEXT, max_new_tokens=4).steps[-1]
    assert last.step.tokens != before
    errors = last.compute_overlay("error").by_module
    assert errors["transformer.h.0"] == 0 < errors["transformer.h.1.mlp.c_proj"]
    location = step.locate()
    assert location.module == "transformer.h.1.mlp.c_proj"
    assert step.parity().locate().node == location.node


def test_flops_are_pytorchs():
    from torch.utils.flop_counter import FlopCounterMode

    model, session = exported("llama")
    inputs = batch(2, 9)
    with FlopCounterMode(display=False) as counter:
        run_eagerly(model, **inputs)
    flops = session.inspect(**inputs).compute_overlay("flops").by_node
    ours = sum(count for node, count in flops.items() if node.op_type in ("MatMul", "Attention"))
    # Only PyTorch works out the rotary angles by a product.
    assert ours == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_new_tokens": 1000}, "1 to 128|1000"),
        ({"max_length": 30}, "takes no max_length"),
        ({"temperatur": 1.0}, "temperature"),
        ({"reference": 3}, "Expected a path"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(nb.Error, match=message):
        exported("gpt2")[1].inspect(TEXT, **arguments)


def test_an_optimized_decoder_has_every_overlay_as_a_plain_file(tmp_path):
    _, session = apply_all("llama", [*FUSED, S.shared_buffer()])
    view = nb.view(session.save(tmp_path / "model.onnx"), overlay="time")
    assert all(view.compute_overlay(name).by_node for name in ("time", "flops", "bytes", "range"))
    with pytest.raises(nb.Error, match="needs a reference"):
        view.compute_overlay("error")
