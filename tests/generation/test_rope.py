"""Longrope and dynamic RoPE give the tokens of the model's own generate, on every path."""

import json

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from tests.models import assert_close, batch, fingerprint, logits_of
from tests.rope import BUILDERS, FORMS, build_dynamic_llama, exported_rope

SEARCHES = [
    {},
    {"output_logits": True},
    {"do_sample": True},
    {"num_beams": 3},
    {"num_beams": 2, "output_scores": True},
    {"use_cache": False},
    {"prefill_chunk_size": 5},
]


def own_tokens(kind, inputs, **settings):
    torch.manual_seed(0)
    return BUILDERS[kind]().generate(**inputs, **{**settings, "return_dict_in_generate": True}).sequences.tolist()


def tokens(session, inputs, **settings):
    torch.manual_seed(0)
    return session.generate(**inputs, **settings).sequences.tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", BUILDERS)
def test_every_search_crosses_the_threshold(kind, form):
    session = exported_rope(kind)
    FORMS[form](session)
    # One repeating prompt invites prompt lookup. In the last batch every row is padded.
    repeating = {"input_ids": torch.tensor([[5, 6, 7] * 4]), "attention_mask": torch.ones(1, 12, dtype=torch.long)}
    all_padded = {name: torch.nn.functional.pad(each, (3, 0)) for name, each in batch(2, 9).items()}
    for inputs in (repeating, batch(2, 12, padded=True), batch(2, 19, padded=True), all_padded):
        for settings in SEARCHES:
            settings = {**settings, "max_new_tokens": 16}
            assert tokens(session, inputs, **settings) == own_tokens(kind, inputs, **settings), settings


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("kind", BUILDERS)
def test_prompts_that_share_a_step_do_not_change_each_other(kind, optimized):
    session = exported_rope(kind)
    if optimized:
        session.optimize()
    session.apply(S.static_cache(slots=3, max_length=48))
    prompts = [batch(1, length, seed=length) for length in (12, 3, 20, 16, 15, 17, 1)]
    results = session.generate_many([each["input_ids"][0] for each in prompts], max_new_tokens=16)
    assert [each.sequences.tolist() for each in results] == [
        own_tokens(kind, each, max_new_tokens=16) for each in prompts
    ]


@pytest.mark.parametrize("kind", BUILDERS)
def test_more_rows_than_slots_still_share_their_frequencies(kind):
    session, inputs = exported_rope(kind), batch(4, 18, padded=True)
    session.apply(S.static_cache(slots=1, max_length=48))
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    first = {name: each[:, :16] for name, each in inputs.items()}
    rest = {name: each if name == "attention_mask" else each[:, 16:] for name, each in inputs.items()}
    model = BUILDERS[kind]()
    with torch.no_grad():
        expected = logits_of(model, **rest, cache=model(**first, use_cache=True).cache)
    assert_close(session.run(**rest, cache=session.run(**first, use_cache=True)["cache"])["logits"], expected)


@pytest.mark.parametrize("has_fields", [True, False])
def test_a_saved_folder_rebuilds_its_cache_even_if_its_manifest_does_not_say_so(has_fields, tmp_path):
    exported_rope("longrope").save(tmp_path)
    if not has_fields:
        manifest = json.loads((tmp_path / "nbtools.json").read_text())
        old = ("vocab_size", "declared_positions", "has_position_table", "default_positions", "source")
        manifest["text"] = {name: manifest["text"][name] for name in old}
        (tmp_path / "nbtools.json").write_text(json.dumps(manifest))
    inputs = batch(1, 12)
    assert tokens(nb.load(tmp_path), inputs, max_new_tokens=16) == own_tokens("longrope", inputs, max_new_tokens=16)


def test_the_reference_forgets_a_longer_text_and_keeps_its_state():
    model, inputs = build_dynamic_llama(), batch(1, 20)
    fresh = logits_of(model, **inputs)
    logits_of(model, **batch(1, 60))
    assert not np.allclose(logits_of(model, **inputs), fresh, atol=1e-3)
    before = fingerprint(model)
    with apply_patches(inference_mode(model)):
        logits_of(model, **batch(1, 90))
        assert_close(logits_of(model, **inputs), fresh)
    assert fingerprint(model) == before


def test_a_graph_without_a_cache_refuses_what_depends_on_one():
    session, inputs = nb.export(build_dynamic_llama(), layout="monolith"), batch(1, 12)
    assert tokens(session, inputs, max_new_tokens=5) == own_tokens("dynamic", inputs, max_new_tokens=5)
    with pytest.raises(nb.Error, match="use_cache=False"):
        session.generate(**inputs, max_new_tokens=6)
    settings = {"max_new_tokens": 16, "use_cache": False}
    assert tokens(session, inputs, **settings) == own_tokens("dynamic", inputs, **settings)
