"""The head, the tokenizer and the weights of an export are the checkpoint's own, and what is left out is named."""

import json
import sys

import huggingface_hub
import pytest
import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file, save_file

import nbtools as nb
from nbtools.conversion.options import Options
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config
from nbtools.models.registry import load_families
from tests.models import altered, fingerprint


def loaded(source, **options):
    return nb.stepwise(source, **options).next().result


def tiny(class_name, **settings):
    kind = getattr(transformers, class_name)
    return build_seeded(lambda: kind(build_tiny_config(kind.config_class.model_type, **settings)), None)


def edit(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def drop_weights(folder, part):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if part not in name}
    save_file(weights, folder / "model.safetensors")


def test_a_token_classifier_gets_no_random_pooler(tmp_path):
    tiny("BertForTokenClassification").save_pretrained(tmp_path)
    with pytest.raises(nb.Error, match=r"no weights for bert\.pooler\.dense"):
        loaded(tmp_path, task="text-classification")
    assert "gives no pooler_output" in loaded(tmp_path, task="feature-extraction").notes[0]


@pytest.mark.parametrize(
    ("class_name", "settings", "part"),
    [
        ("DebertaV2ForSequenceClassification", {"pooler_hidden_size": 32}, "pooler"),
        ("LlamaForCausalLM", {"tie_word_embeddings": False}, "lm_head"),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, "embed_tokens"),
    ],
)
def test_a_missing_weight_that_reaches_an_output_is_refused(class_name, settings, part, tmp_path):
    tiny(class_name, **settings).save_pretrained(tmp_path)
    drop_weights(tmp_path, part)
    with pytest.raises(nb.Error, match="would run on random ones"):
        loaded(tmp_path)


def test_a_missing_pooler_that_nothing_reads_is_accepted(tmp_path):
    nb.tiny("vision-encoder-decoder").save_pretrained(tmp_path)
    drop_weights(tmp_path, "pooler")
    assert not loaded(tmp_path).model.encoder.pooler.dense.weight.any()


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        *((f"Bert{head}", {}) for head in ("Model", "ForMaskedLM", "ForPreTraining", "ForQuestionAnswering")),
        *((f"BertFor{head}Classification", {}) for head in ("Sequence", "Token")),
        ("BertLMHeadModel", {"is_decoder": True}),
        ("RobertaForSequenceClassification", {}),
        *((f"GPT2{head}", {}) for head in ("Model", "LMHeadModel", "ForSequenceClassification")),
        ("BartForConditionalGeneration", {}),
        ("T5ForConditionalGeneration", {"d_kv": 8, "d_ff": 8}),
        ("T5EncoderModel", {"d_kv": 8, "d_ff": 8}),
        ("ViTForImageClassification", {"image_size": 16}),
    ],
)
def test_a_config_with_no_architectures_gets_the_head_that_its_weights_hold(class_name, settings, tmp_path):
    tiny(class_name, **settings).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", architectures=None)
    assert type(loaded(tmp_path).model).__name__ == class_name


def test_two_heads_with_the_same_weights_ask_for_the_task(tmp_path):
    tiny("ModernBertForTokenClassification", cls_token_id=1, sep_token_id=2).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", architectures=None)
    with pytest.raises(nb.Error, match=r"alike. Say which it is with task="):
        loaded(tmp_path)
    assert loaded(tmp_path, task="token-classification").origin.model_class == "ModernBertForTokenClassification"


def save_version(folder, scale, token):
    altered(nb.tiny("gpt2"), "transformer.h.0.attn.c_attn.bias", lambda weight: weight * scale).save_pretrained(folder)
    if token:
        tokenizer = build_byte_tokenizer()
        tokenizer.add_tokens([token])
        tokenizer.save_pretrained(folder)


def added_tokens(model):
    result = loaded(model)
    return " ".join(result.notes) if result.processor is None else list(result.processor.get_added_vocab())[-1]


def test_a_live_model_gets_the_tokenizer_of_its_subfolder_or_none(tmp_path):
    for folder, scale, token in (("", 1, "<root>"), ("v2", 2, "<v2>"), ("v3", 3, None)):
        save_version(tmp_path / folder, scale, token)
    load = transformers.GPT2LMHeadModel.from_pretrained
    assert added_tokens(load(tmp_path)) == "<root>"
    assert added_tokens(load(tmp_path, subfolder="v2", dtype=torch.bfloat16)) == "<v2>"
    assert "pass yours as processor=" in added_tokens(load(tmp_path, subfolder="v3"))
    trained = altered(load(tmp_path, subfolder="v2"), "transformer.h.0.attn.c_attn.bias", torch.zeros_like)
    assert "which revision or subfolder" in added_tokens(trained)


def test_a_live_model_gets_the_tokenizer_of_its_revision(tmp_path, monkeypatch):
    repository, old, new = tmp_path / "models--mock--model", "a" * 40, "b" * 40
    save_version(repository / "snapshots" / old, 1, "<old>")
    save_version(repository / "snapshots" / new, 2, "<new>")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(new)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    where = {"cache_dir": tmp_path, "local_files_only": True}
    load = transformers.GPT2LMHeadModel.from_pretrained
    assert [added_tokens(load("mock/model", revision=each, **where)) for each in (old, "main")] == ["<old>", "<new>"]


_SHOUTING = """
from transformers import PreTrainedTokenizerFast

class Shouting(PreTrainedTokenizerFast):
    def __call__(self, text, **options):
        return super().__call__(text.upper(), **options)
"""


def test_a_trusted_tokenizer_runs_in_its_session_and_in_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder, witness, model = tmp_path / "checkpoint", tmp_path / "ran", nb.tiny("llama", num_hidden_layers=1)
    model.save_pretrained(folder)
    build_byte_tokenizer().save_pretrained(folder)
    (folder / "own.py").write_text(f"open({str(witness)!r}, 'w').close()\n{_SHOUTING}")
    edit(
        folder / "tokenizer_config.json", tokenizer_class="Shouting", auto_map={"AutoTokenizer": [None, "own.Shouting"]}
    )
    try:
        session = nb.export(folder, trust_remote_code=True)
        ids = build_byte_tokenizer()("HELLO")["input_ids"]
        assert session.generate("hello", max_new_tokens=2).sequences[0, :5].tolist() == ids
        assert session.parity("hello", max_new_tokens=2).ok
        assert "Shouting is custom code" in " ".join(session.record.notes)
        session.save(tmp_path / "saved")
    finally:
        for module in [module for module in sys.modules if module.startswith("transformers_modules")]:
            del sys.modules[module]
    witness.unlink()
    again = nb.load(tmp_path / "saved")
    assert again.generate(input_ids=[ids], max_new_tokens=2).sequences.shape == (1, 7)
    with pytest.raises(nb.Error, match="input_ids="):
        again.generate("hello")
    assert not witness.exists()


def test_a_custom_decoder_is_known_by_its_auto_map_whatever_its_name():
    config = transformers.PreTrainedConfig(auto_map={"AutoModelForCausalLM": "own.OwnLMHeadModel"})
    assert load_families()["decoder"].matches(config, ["OwnLMHeadModel"])
    assert not load_families()["decoder"].matches(config, ["OwnForSequenceClassification"])


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "clip", "sentence-transformers"])
def test_tokens_beyond_the_embedding_are_named(name):
    model = nb.tiny(name)
    assert not [note for note in loaded(model).notes if "beyond" in note]
    processor = loaded(model).processor
    getattr(processor, "tokenizer", processor).add_tokens(["<tool>"])
    assert "embedding: '<tool>' (1 in all)" in " ".join(loaded(model).notes)


def tiny_gemma3():
    text = build_tiny_config("gemma3_text", num_key_value_heads=4)
    vision = build_tiny_config("siglip_vision_model", image_size=32)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def test_outputs_and_towers_that_are_left_out_are_named():
    class WithValue(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, **options):
            logits = super().forward(input_ids, **options).logits
            return {"logits": logits, "value": logits.mean(-1)}

    assert "leaves out the model's value" in loaded(WithValue(build_tiny_config("gpt2"))).notes[0]
    for name in ("gpt2", "t5", "sentence-transformers"):
        assert "output_hidden_states=True" in loaded(nb.tiny(name, output_hidden_states=True)).notes[0]
    assert "the vision tower (model.vision_tower)" in loaded(tiny_gemma3(), task="text-generation").notes[0]


def test_attentions_are_exported_or_named(tmp_path):
    tiny("BertModel", num_hidden_layers=1).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", output_attentions=True)
    assert "attn_implementation='eager'" in loaded(tmp_path).notes[0]
    session = nb.export(transformers.BertModel.from_pretrained(tmp_path, attn_implementation="eager"))
    assert session.run(input_ids=[[4, 5, 6]])["attentions.0"].shape[2:] == (3, 3)
    assert "output_attentions" not in " ".join(session.record.notes)


def test_a_decoder_with_a_vision_tower_needs_only_its_tokenizer(tmp_path):
    tiny_gemma3().save_pretrained(tmp_path)
    build_byte_tokenizer().save_pretrained(tmp_path)
    result = loaded(tmp_path, task="text-generation")
    assert result.processor("Hi")["input_ids"] == build_byte_tokenizer()("Hi")["input_ids"]
    assert "the vision tower (model.vision_tower)" in result.notes[0]
    assert result.family.plan(result.model, Options()).parts[0].stacks == ("model.language_model.layers",)


def test_a_cross_encoders_activation_is_named(tmp_path):
    tiny("BertForSequenceClassification", num_labels=1).save_pretrained(tmp_path / "base")
    build_byte_tokenizer().save_pretrained(tmp_path / "base")
    sentence_transformers.CrossEncoder(str(tmp_path / "base")).save(str(tmp_path / "ranker"))
    assert "the activation on a cross-encoder's logits" in loaded(tmp_path / "ranker").notes[0]


def test_an_added_pad_token_does_not_stop_a_batch_of_texts():
    tokenizer = build_byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<added>"})
    session, texts = nb.export(nb.tiny("gpt2", n_layer=1), processor=tokenizer), ["a", "bcd"]
    together = session.generate(texts, max_new_tokens=3).sequences[:, -3:].tolist()
    assert together == [session.generate(text, max_new_tokens=3).sequences[0, -3:].tolist() for text in texts]
    assert session.parity().ok
    with pytest.raises(nb.Error, match="outside the vocabulary"):
        session.generate("a<added>")


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("name", ["gpt2", "sentence-transformers"])
@pytest.mark.parametrize("is_pickle", [False, True])
@pytest.mark.parametrize("is_live", [False, True])
def test_the_reference_does_not_depend_on_the_checkpoints_files(name, is_pickle, is_live, tmp_path):
    """The files keep their size, since after a truncation a fault would kill the test's process."""
    model = nb.tiny(name)
    model.save_pretrained(str(tmp_path))
    if is_pickle:
        as_pickle(tmp_path)
    source = getattr(type(model), "from_pretrained", type(model))(str(tmp_path)) if is_live else tmp_path
    before = fingerprint(source) if is_live else None
    reference = loaded(source).model
    for file in (*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.bin")):
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert fingerprint(reference)[1] == fingerprint(model)[1]
    assert not is_live or (reference is source and fingerprint(source) == before)
