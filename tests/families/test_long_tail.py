"""Architectures that the general families take with a patch or a special case: windows, detectors, composed models."""

import copy

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.data.detections import align_queries
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.models.common.shrunk_models import build_shrunk_model
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config
from tests.models import assert_close, batch, logits_of


def pad_on_the_right(rows, length):
    return {name: each.flip(1) for name, each in batch(rows, length, padded=True).items()}


def assert_same_tokens(session, model):
    settings = {**pad_on_the_right(3, 21), "num_beams": 2, "max_new_tokens": 6}
    np.testing.assert_array_equal(session.generate(**settings).sequences, model.generate(**settings))


def test_longformer_takes_any_length_and_other_global_tokens_in_each_row():
    model = nb.tiny("longformer", num_hidden_layers=1, attention_window=[8])
    sample = batch(2, 7)
    session = nb.export(model, sample={**sample, "global_attention_mask": torch.eye(2, 7, dtype=torch.long)})
    inputs = {**pad_on_the_right(3, 37), "global_attention_mask": torch.zeros(3, 37, dtype=torch.long)}
    inputs["global_attention_mask"][[0, 0, 2], [3, 30, 17]] = 1
    is_real = inputs["attention_mask"].numpy() == 1
    assert_close(session.run(**inputs)["logits"][is_real], logits_of(model, **inputs)[is_real])


def test_an_encoder_decoder_model_of_two_robertas_has_a_cache_and_knows_its_positions():
    sides = [build_tiny_config("roberta", num_hidden_layers=1) for _ in range(2)]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        *sides, decoder_start_token_id=1, pad_token_id=0, eos_token_id=2
    )
    model = build_seeded(lambda: transformers.EncoderDecoderModel(config), build_byte_tokenizer())
    session = nb.export(model)
    assert session.bundle.cache.states
    assert session.bundle.text_spec.encoder_input.longest == 255
    assert_same_tokens(session, model)


def test_switch_transformers_routes_tokens_in_the_graph():
    layers = ("num_layers", "num_decoder_layers", "num_sparse_encoder_layers", "num_sparse_decoder_layers")
    model = build_shrunk_model("switch_transformers", "seq2seq", num_experts=3, **dict.fromkeys(layers, 1))
    assert any(type(each).__name__.endswith("Experts") for each in model.modules())
    assert_same_tokens(nb.export(model), model)


@pytest.mark.parametrize(("name", "settings"), [("fsmt", {}), ("led", {"attention_window": [8]}), ("pegasus_x", {})])
def test_encoder_decoders_with_attention_of_their_own_give_pytorchs_tokens(name, settings):
    model = build_shrunk_model(name, "seq2seq", encoder_layers=1, decoder_layers=1, **settings)
    session = nb.export(model)
    assert_same_tokens(session, model)
    assert session.parity("To be", max_new_tokens=3).finding == "rounding"


def test_probing_a_smaller_image_leaves_swins_windows_as_they_were():
    config = transformers.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    model = build_seeded(lambda: transformers.SwinForImageClassification(config), None)
    pixels = torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = logits_of(copy.deepcopy(model), pixel_values=pixels)
    session = nb.export(model)
    assert_close(session.run(pixel_values=pixels)["logits"], expected)
    assert_close(logits_of(model, pixel_values=pixels), expected)


def test_len_of_a_tensor_in_transformers_leaves_the_batch_dynamic():
    backbone = transformers.RTDetrResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    config = transformers.RTDetrConfig(
        **{"backbone_config": backbone, "encoder_in_channels": [8], "feat_strides": [4], "encode_proj_layers": [0]},
        **{"encoder_hidden_dim": 16, "decoder_in_channels": [16], "num_feature_levels": 1, "d_model": 16},
        **{"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "decoder_layers": 1, "num_queries": 6, "num_labels": 3},
    )
    model = build_seeded(lambda: transformers.RTDetrForObjectDetection(config), None)
    pixels = torch.randn(7, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    session = nb.export(model, sample={"pixel_values": pixels[:2]})
    assert "The graph takes only height=32, width=32" in session.record.notes[0]
    assert_close(session.run(pixel_values=pixels)["logits"], logits_of(model, pixel_values=pixels))


@pytest.mark.quick
def test_only_neighbouring_queries_may_change_places():
    rng = np.random.default_rng(0)
    expected = {"pred_boxes": rng.random((2, 9, 4)), "per_layer": rng.random((2, 3, 9)), "other": rng.random((2, 9))}

    def swap(first, second):
        actual = {name: each.copy() for name, each in expected.items()}
        actual["pred_boxes"][1, [first, second]] = expected["pred_boxes"][1, [second, first]]
        actual["per_layer"][1, :, [first, second]] = expected["per_layer"][1, :, [second, first]]
        return actual

    np.testing.assert_equal(align_queries(swap(4, 5), expected), expected)
    np.testing.assert_equal(align_queries(swap(0, 8), expected), swap(0, 8))


@pytest.mark.parametrize("name", ["layoutlm", "xlm", "modernvbert"])
def test_masked_language_models_that_need_care_match_at_another_batch_size(name):
    model, inputs = build_shrunk_model(name, "masked-lm"), pad_on_the_right(4, 13)
    is_real = inputs["attention_mask"].numpy() == 1
    assert_close(nb.export(model).run(**inputs)["logits"][is_real], logits_of(model, **inputs)[is_real])


def test_a_dummy_input_that_the_model_refuses_is_not_blamed_on_the_model():
    with pytest.raises(nb.Error, match=r"dummy inputs, which may not suit it: pixel_values .* Pass sample="):
        nb.export(build_shrunk_model("siglip2", "image-classification"))


def test_detrs_segmentation_head_matches_at_another_batch_size():
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "layer_type": "basic"}
    backbone = transformers.ResNetConfig(**sizes, out_indices=[1, 2, 3, 4])
    layers = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 16))}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=128, num_queries=3, **layers)
    model = build_seeded(lambda: transformers.DetrForSegmentation(config), None)
    pixels = torch.randn(5, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    actual = nb.export(model, sample={"pixel_values": pixels[:2]}).run(pixel_values=pixels)
    with torch.no_grad():
        expected = model(pixel_values=pixels)
    for name in ("logits", "pred_boxes", "pred_masks"):
        assert actual[name].shape == expected[name].shape
        assert max_error(actual[name], expected[name].numpy()) <= compute_tolerance(expected[name].numpy())
