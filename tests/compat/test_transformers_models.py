"""Each private name of transformers and peft that `nbtools.compat` wraps still exists, and still means the same."""

import pkgutil

import peft
import pytest
import torch
import transformers

from nbtools.compat import transformers_caches
from nbtools.compat import transformers_models as compat
from nbtools.compat.torch_modules import list_forward_hooks
from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.patching import Patch, apply_patches

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def model():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def test_the_progress_bars_have_a_flag():
    for is_enabled in (True, False):
        with apply_patches([Patch(compat.PROGRESS_BARS_FLAG, is_enabled, "It is read back.")]):
            assert transformers.utils.logging.is_progress_bar_enabled() is is_enabled


def test_loading_reports_its_weights_and_records_its_folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    calls = []
    with apply_patches([Patch(compat.LOAD_REPORT_LOGGER, lambda **given: calls.append(given), "It is read back.")]):
        loaded = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path)
    (call,) = calls
    report = call["loading_info"]
    assert call["model"] is loaded
    assert (set(report.missing_keys), set(report.unexpected_keys)) == ({"score.weight"}, {"lm_head.weight"})
    assert not (report.mismatched_keys or report.conversion_errors or report.error_msgs)
    assert loaded.config.to_dict()[compat.CHECKPOINT_NAME_FIELD] == str(tmp_path)


def test_loading_reads_and_sets_each_weight_through_two_functions(model, tmp_path):
    model.bfloat16().save_pretrained(tmp_path)
    read, assign = map(pkgutil.resolve_name, (compat.READ_WEIGHT, compat.SET_WEIGHT))
    dtypes, weights = [], {}

    def record_read(tensor, device=None, dtype=None):
        dtypes.append((read(tensor).dtype, dtype))
        return read(tensor, device, dtype)

    def record_assignment(model, name, weight, *more):
        weights[name] = weight.data_ptr()
        assign(model, name, weight, *more)

    recorders = {compat.READ_WEIGHT: record_read, compat.SET_WEIGHT: record_assignment}
    with apply_patches([Patch(target, each, "It is read back.") for target, each in recorders.items()]):
        loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype="float32")
    assert weights == {name: each.data_ptr() for name, each in loaded.named_parameters()}
    assert dtypes == [(torch.bfloat16, torch.float32)] * len(weights)


def test_a_missing_file_is_none(tmp_path):
    (tmp_path / "vocab.json").touch()
    assert compat.find_checkpoint_file(str(tmp_path), "vocab.json") == tmp_path / "vocab.json"
    assert compat.find_checkpoint_file(str(tmp_path), "modules.json") is None
    assert compat.find_checkpoint_file("some/model", "modules.json", cache_dir=tmp_path, local_files_only=True) is None


def test_a_config_holds_its_implementations():
    config = transformers.MixtralConfig(attn_implementation="eager")
    assert compat.get_attention_implementation(config) == "eager"


def test_experts_are_recognized_and_computed_by_the_chosen_function():
    model = build_tiny_decoder("mixtral", num_key_value_heads=2, num_local_experts=2, num_hidden_layers=1)
    (experts,) = filter(compat.is_experts, model.modules())
    with apply_patches([Patch(compat.CHOOSE_EXPERTS, lambda *_: lambda module: module, "To see it called.")]):
        assert experts() is experts
    ones = torch.ones(1, 4)
    assert torch.equal(compat.activate_experts(experts, ones), torch.nn.functional.silu(ones[:, :2]))
    assert compat.normalize_experts(experts, ones, None) is ones


def test_recurrent_gemma_has_a_scan_that_takes_and_returns_its_state():
    ones, reset = torch.ones(1, 2, 1), torch.zeros(1, 2, 1, dtype=torch.bool)
    scan, state = pkgutil.resolve_name(compat.RG_LRU_SCAN), torch.full((1, 1), 4.0)
    outputs, state = scan(None, hidden_states=ones, recurrent_gate=ones / 2, reset=reset, recurrent_states=state)
    assert (outputs.flatten().tolist(), state.item()) == ([3, 2.5], 2.5)


def test_an_auto_class_lists_its_models():
    assert compat.list_model_classes("AutoModelForCausalLM", transformers.GPT2Config()) == [
        transformers.GPT2LMHeadModel
    ]
    assert len(compat.list_model_classes("AutoModel", transformers.FunnelConfig())) == 2
    assert compat.list_model_classes("AutoModelForCausalLM", transformers.ViTConfig()) == []


def test_asking_for_hidden_states_leaves_recognizable_hooks(model):
    model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True)
    hooks = [hook for module in model.modules() for hook in list_forward_hooks(module)]
    assert hooks
    assert all(map(compat.is_output_hook, hooks))
    assert not compat.is_output_hook(print)
    assert any(compat.OUTPUT_HOOKS_FLAG in vars(module) for module in model.modules())


def test_a_model_with_an_adapter_is_marked(model):
    model.add_adapter(peft.LoraConfig(r=1))
    assert set(compat.PEFT_ATTRIBUTES) <= vars(model).keys()


def test_disabled_adapters_are_recognized(model):
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(num_virtual_tokens=1, task_type="CAUSAL_LM"))
    assert not compat.has_adapters_disabled(tuned)
    with tuned.disable_adapter():
        assert compat.has_adapters_disabled(tuned)


def test_a_model_extends_a_built_cache(model):
    past = torch.randn(1, 2, 3, 4)
    given = {transformers_caches.ARGUMENT: transformers_caches.build_cache([{"key": past, "value": -past}])}
    cache = model(torch.ones(1, 2, dtype=torch.long), **given, use_cache=True)[transformers_caches.ARGUMENT]
    (layer,), cross = transformers_caches.read_cache(cache)
    keys, values = layer.values()
    assert transformers_caches.holds_keys_and_values(cache)
    assert (keys.shape, cross) == ((1, 2, 5, 4), [])
    assert torch.equal(values[:, :, :3], -past)


def test_an_encoder_decoder_cache_keeps_its_halves_apart():
    own, cross = torch.zeros(1, 1, 2, 1), torch.zeros(1, 1, 3, 1)
    cache = transformers_caches.build_cache(*([{"key": each, "value": each}] for each in (own, cross)))
    assert [layers[0]["key"].shape[2] for layers in transformers_caches.read_cache(cache)] == [2, 3]
    assert not transformers_caches.holds_keys_and_values(None)
