import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools.base import progress
from nbtools.graph.provenance import module_of, source_of
from nbtools.models.common.tiny import build_tiny_decoder
from tests.architectures import SETTINGS
from tests.models import assert_close, batch, exported, logits_of


def modules_and_ops(session):
    return [(module_of(node), node.op_type, source_of(node)) for node in session.bundle["decoder"].graph]


def assert_matches(session, model):
    inputs = batch(2, 7)
    assert_close(session.run(**inputs)["logits"], logits_of(model, **inputs))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_copies_give_the_same_graph_as_the_plain_trace(name):
    copied, plain = exported(name)[1], exported(name, copy_blocks=False)[1]
    assert (len(copied.record.notes), plain.record.notes) == (1, ())
    assert not nb.diff(plain, copied)
    assert sorted(modules_and_ops(copied)) == sorted(modules_and_ops(plain))


PATTERNS = {
    "gemma3_text": {
        **{"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4},
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    },
    "lfm2": {**SETTINGS["lfm2"], "layer_types": ["conv", "conv", "conv", "full_attention", "conv", "full_attention"]},
}


@pytest.mark.parametrize("name", PATTERNS)
def test_blocks_in_a_pattern_are_copied_from_one_of_each_kind(name):
    model = build_tiny_decoder(name, num_hidden_layers=6, **PATTERNS[name])
    session = nb.export(model)
    assert "Traced 3 of the 6 blocks of model.layers; the rest are copies." in session.record.notes
    assert_matches(session, model)
    inputs = {**batch(2, 7), "max_new_tokens": 6, "do_sample": False}
    np.testing.assert_array_equal(session.generate(**inputs).sequences, model.generate(**inputs))


def test_module_paths_and_weight_names_are_the_users_own():
    model, session = exported("llama")
    graph = session.bundle["decoder"].graph
    assert {module_of(node) for node in graph} <= {path for path, _ in model.named_modules()}
    assert {name for name, _ in model.named_parameters()} <= set(graph.initializers)
    assert "lm_head.weight" not in graph.initializers


def test_weights_that_happen_to_be_equal_or_zero_in_the_traced_blocks_stay_apart():
    model = build_tiny_decoder("gpt2", num_hidden_layers=4)
    with torch.no_grad():
        for block in model.transformer.h[:2]:
            block.ln_1.weight.fill_(1)
            block.mlp.c_fc.bias.zero_()
    session = nb.export(model)
    assert "the rest are copies" in session.record.notes[0]
    assert_matches(session, model)


def test_blocks_that_visibly_differ_take_the_plain_trace_and_say_why():
    model = build_tiny_decoder("gpt2", scale_attn_by_inverse_layer_idx=True)
    session = nb.export(model)
    assert "transformer.h.2 differs from transformer.h.1 in attn.scaling" in session.record.notes[0]
    assert_matches(session, model)


def test_verification_catches_blocks_that_differ_only_in_what_they_do():
    class ByIndex(torch.nn.Module):
        def __init__(self, index):
            super().__init__()
            self.layer_idx = index

        def forward(self, x):
            return x * (2 + self.layer_idx)

    model = build_tiny_decoder("gpt2")
    for index, block in enumerate(model.transformer.h):
        block.mlp.act = ByIndex(index)
    session = nb.export(model)
    assert "plain trace of all 3 blocks of transformer.h, because copying them did not work" in session.record.notes[0]
    assert_matches(session, model)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x * 2 if x.shape[0] == 1 else x, "does not match PyTorch"), (torch.special.bessel_j0, "bessel_j0")],
    ids=["wrong", "untranslatable"],
)
def test_a_fault_of_the_traced_blocks_is_not_tried_again_at_full_depth(function, message):
    model, reports = build_tiny_decoder("gpt2"), []
    for block in model.transformer.h:
        del block.mlp.act
        block.mlp.act = function
    with progress.listening(reports.append), pytest.raises(nb.Error, match=message):
        nb.export(model)
    assert "tracing transformer.h.1" in reports
    assert "tracing transformer.h.2" not in reports


def test_the_session_owns_its_weights():
    model = nb.tiny("llama")
    session, inputs = nb.export(model), batch(1, 4)
    before = session.run(**inputs)["logits"]
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.zero_()
    session.configure(threads=1)
    np.testing.assert_allclose(session.run(**inputs)["logits"], before, atol=1e-6)
