import numpy as np
import pytest
import torch
import transformers

import nbtools as nb
from nbtools import surgery as S
from nbtools.generation.search.prompt_lookup import find_draft_tokens
from nbtools.runtime.runner import Runner
from tests.models import assert_close, source_for
from tests.surgery.attention.cases import opened

# Draft tokens that are right, wrong at once, wrong half-way, and cut short by the end.
SCRIPT = [5, 6, 7, 8, 9, 5, 6, 7, 8, 4, 5, 6, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ([1, 2], []),
        ([1, 2, 3, 2], [3]),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], [4, 5, 9, 2, 3]),
        ([1, 5, 1, 6, 1], [6]),
        ([1, 2] * 3, [1, 2, 1, 2, 1]),
    ],
)
def test_the_longest_match_decides_and_then_the_latest(text, draft):
    assert find_draft_tokens(np.array(text)).tolist() == draft


def scripted(generate, model, script=SCRIPT):
    """The logits from which each token of the script was to be chosen."""
    seen = []

    def follow(ids, scores):
        seen.append(scores[0].numpy().copy())
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(script[len(seen) - 1]), 0)

    padded = {"input_ids": torch.tensor([[0, 0, 11, 12]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    inputs = source_for(model, 1) if model.config.is_encoder_decoder else padded
    generate(**inputs, max_new_tokens=len(script), logits_processor=transformers.LogitsProcessorList([follow]))
    return np.array(seen)


@pytest.fixture
def passes(monkeypatch):
    made, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given, **more: made.append(1) or run(*given, **more))
    return made


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "falcon", "t5", "bart", "trocr"])
@pytest.mark.parametrize("first", [S.multi_head_attention(), S.group_query_attention()], ids=lambda each: each.name)
def test_draft_tokens_save_passes_and_change_no_logit(name, first, passes):
    model, session = opened(name, first, S.shared_buffer(), S.last_token_logits(optional=True))
    passes.clear()
    assert_close(scripted(session.generate, model), scripted(model.generate, model))
    assert len(passes) == len(SCRIPT) - 9 + model.config.is_encoder_decoder


@pytest.mark.parametrize(
    "last", [S.last_token_logits(), S.split_prefill(), S.indirect_cache(), S.quantize_dynamic()], ids=lambda s: s.name
)
def test_other_graphs_take_one_token_a_pass(last, passes):
    model, session = opened("gpt2", S.shared_buffer(), last)
    passes.clear()
    assert len(scripted(session.generate, model)) == len(passes) == len(SCRIPT)


def test_a_rotation_that_stretches_with_the_length_is_not_drafted_across():
    factors = {"factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    # The change falls inside a step that would otherwise carry draft tokens.
    rotation = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 10, **factors}
    model = nb.tiny("llama", num_hidden_layers=1, max_position_embeddings=40, rope_parameters=rotation)
    session = nb.export(model)
    session.optimize()
    assert_close(scripted(session.generate, model), scripted(model.generate, model))


def test_positions_that_skip_padding_are_not_drafted_across():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    config = transformers.M2M100Config(vocab_size=259, d_model=16, max_position_embeddings=64, init_std=0.3, **sides)
    model = transformers.M2M100ForConditionalGeneration(config).eval()
    session, script = nb.export(model), [5, 6, config.pad_token_id, 8] * 4
    session.optimize()
    assert_close(scripted(session.generate, model, script), scripted(model.generate, model, script))
