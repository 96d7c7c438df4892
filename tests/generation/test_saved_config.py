"""Every field of a model's own generation config survives saving, and gives PyTorch's tokens."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools.conversion.loading.assets import collect_assets
from nbtools.generation.configs import read_generation_config, write_generation_config
from nbtools.models.registry import load_families
from nbtools.session.workspace import Workspace
from tests.models import batch, exported

SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.3, "top_h": 0.4, "typical_p": 0.3}
CHANGE_TOKENS = [
    {"max_length": 9},
    {"max_new_tokens": np.int64(3)},
    {"min_length": 12, "eos_token_id": list(range(128))},
    {"min_new_tokens": 4, "eos_token_id": tuple(range(128)), "pad_token_id": 200},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": "never"},
    *({"do_sample": True, name: value} for name, value in SAMPLING.items()),
    {"do_sample": True, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01, "renormalize_logits": True},
    {"repetition_penalty": 3.0, "encoder_repetition_penalty": 3.0, "remove_invalid_values": True},
    {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1},
    {"bad_words_ids": [[each] for each in range(3, 200)]},
    {"forced_bos_token_id": 7, "forced_eos_token_id": 8},
    {"exponential_decay_length_penalty": (1, 3.0)},
    {"suppress_tokens": np.arange(200), "begin_suppress_tokens": torch.arange(200, 250)},
    {"sequence_bias": {(7,): 9.0, (7, 7): -50.0, (7, 12): 60.0}},
    {"sequence_bias": [[[7], 9.0], [[7, 7], -50.0]]},
    {"guidance_scale": 3.0},
    {"watermarking_config": transformers.WatermarkingConfig(bias=9.0)},
    {"watermarking_config": transformers.SynthIDTextWatermarkingConfig(ngram_len=2, keys=[1, 2, 3]), "do_sample": True},
]
CHANGE_NOTHING = [
    {"cache_implementation": "static", "max_cache_len": 64, "disable_compile": True},
    {"cache_implementation": "static", "compile_config": transformers.CompileConfig()},
    *({"cache_implementation": name} for name in ("hybrid", "sliding_window", "hybrid_chunked", "dynamic")),
    {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 2, "num_assistant_tokens": 4},
    {"use_cache": False},
    {"prefill_chunk_size": 2, "max_time": 600.0},
    {"output_scores": True, "output_logits": True, "output_hidden_states": True, "return_dict_in_generate": True},
]


def opened_with(fields):
    """The tiny Llama with `fields` in its generation config, and a session with the configs that its export saves."""
    model, session = exported("llama")
    model = copy.deepcopy(model)
    vars(model.generation_config).update(fields)
    assets = collect_assets(model, None, load_families()["decoder"])
    bundle = replace(session.bundle, assets={**session.bundle.assets, **assets})
    return model, nb.Session(bundle, Workspace(bundle, model))


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize("fields", CHANGE_TOKENS + CHANGE_NOTHING, ids=" ".join)
def test_the_models_own_settings_give_pytorchs_tokens(fields):
    (model, session), inputs = opened_with(fields), batch(1, 5)
    torch.manual_seed(0)
    expected = model.generate(**inputs, return_dict_in_generate=True).sequences.tolist()
    torch.manual_seed(0)
    assert session.generate(**inputs).sequences.tolist() == expected


def test_a_cache_that_changes_the_tokens_is_refused_by_name():
    with pytest.raises(nb.Error, match="pass cache_implementation=None"):
        opened_with({"cache_implementation": "quantized"})[1].generate("a")


def test_the_models_own_config_may_be_passed_back():
    model, session = opened_with({"cache_implementation": "static", "max_new_tokens": 2})
    assert session.generate("a", generation_config=model.generation_config).sequences.shape == (1, 3)


def test_a_bias_is_read_as_transformers_writes_it_and_written_as_it_reads_it(tmp_path):
    config, pairs = transformers.GenerationConfig(sequence_bias={(7,): 1.0, (7, 12): 2.0}), [[[7], 1.0], [[7, 12], 2.0]]
    assert sorted(read_generation_config(config.to_json_string().encode()).sequence_bias) == pairs
    (tmp_path / "generation_config.json").write_bytes(write_generation_config(config))
    assert sorted(transformers.GenerationConfig.from_pretrained(tmp_path).sequence_bias) == pairs
