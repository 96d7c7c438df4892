"""The decoder family beyond its tiny models: other architectures, and real weights."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.models.common.tiny import build_tiny_decoder
from tests.checkpoints import real_export
from tests.models import assert_close, batch, exported, logits_of, size_of

DISTILGPT2 = "distilbert/distilgpt2"
P = "The capital of France is"
G_OF_P = [262, 3139, 286, 262, 4141, 2066, 13, 383]


def new_tokens(session, prompt=P, **settings):
    return session.generate(prompt, max_new_tokens=8, **settings).sequences[:, 5:].tolist()


def test_ports_and_axes_have_the_usual_names():
    graph = exported("llama")[1].bundle["decoder"].graph
    inputs, outputs = (
        {value.name: list(map(str, value.shape)) for value in side} for side in (graph.inputs, graph.outputs)
    )
    assert list(inputs)[:5] == [
        "input_ids",
        "attention_mask",
        "position_ids",
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]
    assert inputs["attention_mask"] == ["batch_size", "total_sequence_length"]
    assert inputs["past_key_values.2.value"] == ["batch_size", "2", "past_sequence_length", "8"]
    assert outputs["logits"] == ["batch_size", "sequence_length", "259"]
    assert outputs["present.2.key"] == ["batch_size", "2", "total_sequence_length", "8"]


@pytest.mark.parametrize(
    ("model_type", "settings", "note"),
    [
        ("bloom", {}, "copies"),
        ("mpt", {"max_seq_len": 64}, "copies"),
        ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 4}, "copies"),
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8}, "layer_types"),
        ("openai-gpt", {}, "its graph has none"),
    ],
)
def test_an_architecture_that_it_has_never_heard_of(model_type, settings, note):
    model = build_tiny_decoder(model_type, **settings)
    session = nb.export(model)
    inputs = batch(2, 12)
    assert note in " ".join(session.record.notes)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))
    assert session.parity(**inputs, num_beams=2).finding == "rounding"


@pytest.fixture(scope="module")
def distilgpt2():
    return real_export(DISTILGPT2)


@pytest.mark.hub
class TestDistilgpt2:
    def test_greedy_text_is_the_new_text_only(self, distilgpt2):
        result = distilgpt2.finish().generate(P, max_new_tokens=8)
        assert result.sequences[:, 5:].tolist() == [G_OF_P]
        assert result.text == [" the capital of the French Republic. The"]

    def test_padding_does_not_change_the_text(self, distilgpt2):
        session = distilgpt2.finish()
        result = session.generate(["Hello", P], max_new_tokens=8, output_logits=True)
        assert result.sequences[:, 5:].tolist() == [[383, 717, 640, 314, 2497, 257, 649, 983], G_OF_P]
        assert np.isfinite(result.logits).all()
        assert session.processor.pad_token is None

    def test_no_repeated_pairs(self, distilgpt2):
        assert new_tokens(distilgpt2.finish(), no_repeat_ngram_size=2) == [[262, 3139, 329, 262, 4141, 9303, 13, 383]]

    def test_beam_search(self, distilgpt2):
        result = distilgpt2.finish().generate(P, max_new_tokens=8, num_beams=4)
        assert result.sequences[:, 5:].tolist() == [[262, 3139, 286, 4881, 13, 632, 318, 262]]
        assert result.sequences_scores == pytest.approx([-1.3160], abs=1e-4)

    def test_sampling_follows_the_top_five(self, distilgpt2):
        session, drawn = distilgpt2.finish(), Counter()
        torch.manual_seed(0)
        for _ in range(8):
            result = session.generate(P, do_sample=True, top_k=5, max_new_tokens=1, num_return_sequences=250)
            drawn.update(result.sequences[:, -1].tolist())
        shares = {token: count / 2000 for token, count in drawn.items()}
        assert shares == pytest.approx({262: 0.352, 1363: 0.246, 783: 0.149, 257: 0.147, 852: 0.106}, abs=0.035)

    def test_its_generation_config_survives_surgery_and_saving(self, tmp_path):
        model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
        model.generation_config.repetition_penalty = 1.3
        session = nb.export(model)
        session.optimize()
        session.save(tmp_path)
        assert new_tokens(nb.load(tmp_path)) == [[262, 4387, 1748, 287, 2031, 11, 351, 257]]
        settings = tmp_path / "generation_config.json"
        settings.write_text(json.dumps({"eos_token_id": [50256, 286]}))
        assert new_tokens(nb.load(tmp_path)) == [[262, 3139, 286]]

    def test_the_files_are_the_size_of_the_checkpoint_and_find_their_reference(self, distilgpt2, tmp_path):
        session, weights = distilgpt2.finish(), 4 * distilgpt2.model.num_parameters()
        assert size_of(session.save(tmp_path)) == pytest.approx(weights, rel=0.03)
        gelu, *_ = session.optimize()
        assert [(group.count, group.module) for group in gelu.diff.groups] == [(6, "transformer.h.*.mlp.act")]
        assert size_of(session.save(tmp_path)) == pytest.approx(weights, rel=0.03)
        loaded = nb.load(tmp_path)
        assert (loaded.bundle.origin.hub_id, len(loaded.bundle.origin.revision)) == (DISTILGPT2, 40)
        assert loaded.parity().finding == "rounding"


@pytest.mark.hub
def test_smollm2_answers_through_its_chat_template():
    export = real_export("HuggingFaceTB/SmolLM2-135M-Instruct")
    session, messages = export.finish(), [{"role": "user", "content": "What is the capital of France?"}]
    session.optimize()
    prompt = session.processor.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    result = session.generate(messages, max_new_tokens=12)
    assert result.sequences.tolist() == export.model.generate(**prompt, max_new_tokens=12).tolist()
    assert "Paris" in result.text[0]
    assert session.record.notes == ("Traced 2 of the 30 blocks of model.layers; the rest are copies.",)
