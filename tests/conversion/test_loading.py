import copy
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch
import transformers

import nbtools as nb
from tests.models import assert_close, batch, exported, fingerprint, logits_of, op_types


def test_a_live_bfloat16_model_exports_to_float32_and_stays_as_it_is():
    model = nb.tiny("llama").to(torch.bfloat16)
    before, session, inputs = fingerprint(model), nb.export(model), batch(2, 5)
    assert fingerprint(model) == before
    assert session.bundle["decoder"].graph.initializers["model.norm.weight"].dtype == ir.DataType.FLOAT
    assert_close(session.run(**inputs)["logits"], logits_of(copy.deepcopy(model).float(), **inputs))
    assert session.parity(reference=model).ok


def test_a_float16_folder_with_no_tokenizer(tmp_path):
    nb.tiny("gpt2").half().save_pretrained(tmp_path / "checkpoint")
    session = nb.export(tmp_path / "checkpoint")
    assert session.processor is None
    assert session.generate(input_ids=[[5, 6]], max_new_tokens=2).text is None
    with pytest.raises(nb.Error, match="no tokenizer"):
        session.generate("Hello")
    saved = session.save(tmp_path / "saved")
    assert not [file for file in saved.iterdir() if str(tmp_path).encode() in file.read_bytes()]
    with pytest.raises(nb.Error, match="reference="):
        nb.load(saved).parity()
    assert nb.load(saved).parity(reference=tmp_path / "checkpoint").ok


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_opset_18_has_no_newer_operator(name):
    _, session = exported(name, opset=18)
    assert session.bundle["decoder"].opset_imports == {"": 18}
    assert not {"Attention", "RMSNormalization", "RotaryEmbedding"} & set(op_types(session))
    assert session.parity().finding == "rounding"


def test_opset_23_has_standard_attention():
    assert op_types(exported("llama")[1]).count("Attention") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"copy_block": False}, "Did you mean 'copy_blocks'"),
        ({"layout": "monolit"}, "Did you mean 'monolith'"),
        ({"layout": "merged"}, "for encoder-decoders"),
        ({"opset": 11}, "opset=11"),
        ({"opset": "23"}, "opset='23'"),
        ({"task": "text-generaton"}, "Did you mean 'text-generation'"),
        ({"patches": [print]}, "nb.Patch"),
        ({"processor": 3}, "processor="),
        ({"revision": "main"}, "revision="),
        ({"processor": "tests/conversion"}, "processor"),
        ({"dtype": "float16"}, "to_float16"),
        ({"token": "hf_"}, "HF_TOKEN"),
        ({"trust_remote_code": "no"}, "True or False"),
        ({"layout": ["merged"]}, "Unknown layout"),
        ({"task": 3}, "task must be text"),
        ({"sample": torch.ones(1, 2)}, "does not apply"),
        ({"vocoder": "any"}, "vocoder= does not apply to the decoder family. It is for SpeechT5"),
        ({"vocodr": None}, "Did you mean 'vocoder'"),
        ({"family_options": {}}, "Unknown export option 'family_options'"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(nb.Error, match=message):
        nb.export(nb.tiny("gpt2"), **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "got NoneType"),
        (torch.nn.Linear(1, 1), "Pass sample="),
        (7, "got int"),
        (transformers.GPT2LMHeadModel, "got the class GPT2LMHeadModel"),
        (SimpleNamespace(model=torch.nn.Linear(1, 1)), r"Pass its \.model"),
        ("", "empty"),
        ("x " * 200, "Cannot load the model"),
        ("https://localhost/distilbert/distilgpt2", "hub id alone"),
        ("./no/such/folder", "does not exist"),
        ("not a valid id!", "does not exist"),
        ("tests/bundle/format_1", "nb.load"),
        ("tests/bundle/format_1/model.onnx", "nb.load"),
    ],
)
def test_an_unknown_model_is_refused(source, message):
    with pytest.raises(nb.Error, match=message):
        nb.export(source)


def test_a_model_without_its_head_is_refused_and_gets_no_random_one(tmp_path):
    config = transformers.LlamaConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=9)
    model = transformers.LlamaModel(config)
    with pytest.raises(nb.Error, match=r"LlamaModel is not a model for .*text-generation"):
        nb.export(model, task="text-generation")
    model.save_pretrained(tmp_path)
    with pytest.raises(nb.Error, match=r"no weights for lm_head\.weight"):
        nb.export(tmp_path, task="text-generation")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gtp2", {}, "Did you mean 'gpt2'"),
        (None, {}, "Unknown tiny model None"),
        ("llama", {"num_hiden_layers": 2}, "Did you mean 'num_hidden_layers'"),
        ("llama", {"hidden_size": "32"}, "cannot be built"),
        ("llama", {"vocab_size": -1}, "cannot be built"),
        ("llama", {"vocab_size": 10**12}, "needs about"),
        ("sentence-transformers", {"pooling": "maen"}, "maen"),
    ],
)
def test_a_tiny_model_that_cannot_be_built_is_refused(name, settings, message):
    with pytest.raises(nb.Error, match=message):
        nb.tiny(name, **settings)
