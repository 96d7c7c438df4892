"""PEFT adapters and other wrappers. Most tests stop after the load stage, since the export sees only a plain model."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.base import imports
from nbtools.conversion.loading import adapters
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config
from tests.checkpoints import pytorch_model
from tests.models import assert_close, batch, fingerprint, logits_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

INPUTS = batch(3, 6, padded=True)


def loaded(source, **options):
    return nb.stepwise(source, **options).next().result


def trained(model):
    """With every trainable weight moved, as a new adapter changes nothing."""
    noise = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(mark in name for mark in ("lora_", "ia3_", "modules_to_save", "trainable_tokens_delta")):
                weight.add_(0.1 * torch.randn(weight.shape, generator=noise))
    return model.eval()


def lora(model, **settings):
    return trained(peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, **settings})))


def with_two(active):
    model = lora(nb.tiny("llama"))
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"]))
    model.base_model.set_adapter(active)
    return trained(model)


def then(model, *calls):
    for call in calls:
        getattr(model.base_model, call)()
    return model


def with_added_adapter():
    model = nb.tiny("llama")
    model.add_adapter(peft.LoraConfig(r=2))
    return trained(model)


def classifier(**settings):
    config = build_tiny_config("bert", num_hidden_layers=1, **settings)
    return build_seeded(lambda: transformers.BertForSequenceClassification(config), None)


LIVE = {
    "dora": lambda: lora(nb.tiny("llama"), use_dora=True, task_type="CAUSAL_LM"),
    "ia3": lambda: trained(peft.get_peft_model(nb.tiny("llama"), peft.IA3Config(task_type="CAUSAL_LM"))),
    "seq2seq": lambda: lora(nb.tiny("t5"), task_type="SEQ_2_SEQ_LM"),
    "classifier": lambda: lora(classifier(), task_type="SEQ_CLS"),
    "tied head": lambda: lora(nb.tiny("llama"), target_modules=["lm_head"]),
    "tied embedding": lambda: lora(nb.tiny("llama"), target_modules=["embed_tokens"]),
    "trainable tokens": lambda: lora(nb.tiny("llama"), trainable_token_indices=[0, 5]),
    "second of two": lambda: with_two("other"),
    "both of two": lambda: with_two(["default", "other"]),
    "merged": lambda: then(lora(nb.tiny("llama")), "merge_adapter"),
    "disabled": lambda: then(lora(classifier(), task_type="SEQ_CLS"), "disable_adapter_layers"),
    "merged and disabled": lambda: then(lora(nb.tiny("llama")), "merge_adapter", "disable_adapter_layers"),
    "add_adapter": with_added_adapter,
    "bfloat16": lambda: lora(nb.tiny("llama").to(torch.bfloat16)),
    "compiled": lambda: torch.compile(lora(nb.tiny("llama")), backend="eager"),
}


@pytest.mark.parametrize("kind", LIVE)
def test_a_live_adapter_is_merged_into_a_copy(kind):
    model = LIVE[kind]()
    before, result = fingerprint(model), loaded(model)
    assert fingerprint(model) == before
    assert not any(type(module).__module__.startswith("peft") for module in result.model.modules())
    assert ("are disabled" if "disabled" in kind else "merged into its weights") in " ".join(result.notes)
    inputs = {**INPUTS, **({"decoder_input_ids": INPUTS["input_ids"]} if kind == "seq2seq" else {})}
    assert_close(logits_of(result.model, **inputs), logits_of(getattr(model, "_orig_mod", model).float(), **inputs))


def test_lora_over_gpt2_generates_pytorchs_tokens_and_is_its_own_reference(tmp_path):
    nb.tiny("gpt2", n_layer=1).save_pretrained(tmp_path / "base")
    build_byte_tokenizer().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = lora(base, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model.save_pretrained(tmp_path / "adapter")
    session, settings = nb.export(model), {"max_new_tokens": 6, "no_repeat_ngram_size": 2}
    assert "the LoRA adapter 'default'" in session.record.notes[0]
    np.testing.assert_array_equal(
        session.generate(**INPUTS, **settings).sequences, model.generate(**INPUTS, **settings)
    )
    again = nb.load(session.save(tmp_path / "saved"))
    assert again.bundle.origin.hub_id is None
    references = model, tmp_path / "adapter", tmp_path / "base"
    assert [again.parity("Hi", reference=each, max_new_tokens=2).ok for each in references] == [True, True, False]


def on_disk(model, folder, **settings):
    model.save_pretrained(folder / "base")
    build_byte_tokenizer().save_pretrained(folder / "base")
    return settings.pop("kind", type(model)).from_pretrained(folder / "base", **settings)


def test_an_adapter_folder_brings_its_head_to_a_base_that_has_none(tmp_path):
    base = on_disk(nb.tiny("bert"), tmp_path, kind=transformers.BertForSequenceClassification, num_labels=5)
    model = lora(base, task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    result = loaded(tmp_path / "adapter")
    assert (result.origin.task, result.origin.hub_id, len(result.processor)) == ("text-classification", None, 259)
    assert_close(logits_of(result.model, **INPUTS), logits_of(model, **INPUTS))


def test_an_adapter_folder_with_no_head_gets_no_random_one(tmp_path):
    lora(on_disk(nb.tiny("bert"), tmp_path)).save_pretrained(tmp_path / "adapter")
    assert type(loaded(tmp_path / "adapter").model) is transformers.BertModel
    with pytest.raises(nb.Error, match=r"no weights for classifier"):
        loaded(tmp_path / "adapter", task="text-classification")


def test_an_adapter_folder_brings_its_added_tokens(tmp_path):
    base, tokenizer = on_disk(nb.tiny("llama"), tmp_path), build_byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = lora(base, task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    result, ids = loaded(tmp_path / "adapter"), torch.tensor([[4, 259, 7]])
    assert result.processor("<tool>")["input_ids"] == [259]
    assert_close(logits_of(result.model, input_ids=ids), logits_of(model, input_ids=ids))


def test_an_adapter_beside_whole_weights_is_applied_or_asks_for_peft(tmp_path, monkeypatch):
    model = lora(on_disk(nb.tiny("llama"), tmp_path), task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "base")
    assert_close(logits_of(loaded(tmp_path / "base").model, **INPUTS), logits_of(model, **INPUTS))
    monkeypatch.setattr(imports, "find_spec", lambda name: None)
    with pytest.raises(nb.Error, match="pip install peft"):
        loaded(tmp_path / "base")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./moved"}, r"only an adapter, and its base model is \./moved.*does not exist"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "does not fit.*missing"),
    ],
)
def test_an_adapter_folder_that_does_not_fit_names_the_cause(change, message, tmp_path):
    lora(on_disk(nb.tiny("llama"), tmp_path), task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **change}))
    with pytest.raises(nb.Error, match=message):
        loaded(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT TUNING adapter adds virtual"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PREFIX TUNING adapter adds virtual"),
        (peft.LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "cannot be merged.*aLoRA"),
        (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"), "cannot be merged"),
    ],
)
def test_what_cannot_be_merged_is_refused(config, message, tmp_path):
    model = peft.get_peft_model(on_disk(nb.tiny("llama"), tmp_path), copy.deepcopy(config))
    model.save_pretrained(tmp_path / "adapter")
    for source in (model, tmp_path / "adapter"):
        with pytest.raises(nb.Error, match=message):
            loaded(source)


@pytest.mark.parametrize("has_dummy_inputs", [True, False])
def test_a_merge_that_changes_the_result_is_refused(has_dummy_inputs, monkeypatch):
    model, right = lora(nb.tiny("llama")), peft.tuners.lora.Linear.get_delta_weight
    if not has_dummy_inputs:
        monkeypatch.setattr(adapters, "make_dummy_inputs", lambda model: {})
    pytorch_model(model, None)
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *given: 1.05 * right(*given))
    with pytest.raises(nb.Error, match="Merging the adapter changes"):
        pytorch_model(model, None)


def test_a_sentence_transformer_with_an_adapter(tmp_path):
    nb.tiny("sentence-transformers").save(str(tmp_path / "base"))
    model = type(nb.tiny("sentence-transformers"))(str(tmp_path / "base"))
    model.add_adapter(peft.LoraConfig(r=2))
    trained(model).save(str(tmp_path / "tuned"))
    for source in (model, tmp_path / "tuned"):
        assert_close(loaded(source).model.encode(["Hello"]), model.encode(["Hello"]))


def test_a_compiled_or_parallel_model_is_the_model_inside():
    model = nb.tiny("gpt2")
    parallel = torch.nn.DataParallel(model)
    for wrapped in (torch.compile(model, backend="eager"), parallel, torch.compile(parallel, backend="eager")):
        result = loaded(wrapped)
        assert (result.model, result.family.name, len(result.processor)) == (model, "decoder", 259)


def test_compiled_parts_are_not_compiled_for_the_export():
    def refuse(*_):
        raise AssertionError("compiled")

    model, expected = nb.tiny("gpt2"), logits_of(nb.tiny("gpt2"), **INPUTS)
    model.forward = torch.compile(model.forward, backend=refuse)
    model.transformer.h[0].compile(backend=refuse)
    model.transformer.h[1] = torch.compile(model.transformer.h[1], backend=refuse)
    before, plain = fingerprint(model), loaded(model).model
    assert fingerprint(model) == before
    assert plain.state_dict().keys() == nb.tiny("gpt2").state_dict().keys()
    assert_close(logits_of(plain, **INPUTS), expected)
