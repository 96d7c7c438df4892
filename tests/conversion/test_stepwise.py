from functools import partial

import pytest
import torch
from transformers.integrations import sdpa_attention
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import nbtools as nb
from nbtools.base import progress
from nbtools.conversion.tracing import lowering
from nbtools.models.common.tiny import build_tiny_decoder
from tests.models import exported, fingerprint, finished, op_types

STAGES = ["load", "plan", "patch", "capture", "translate", "clean up", "verify"]


class Activation(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gpt2_with(function):
    model = build_tiny_decoder("gpt2", num_hidden_layers=1)
    model.transformer.h[0].mlp.act = Activation(function).eval()
    return model


def branch_on_data(x):
    return x * 0 if x.abs().max() > 1e9 else x


def freeze_length(x):
    return x.reshape(-1, int(x.shape[1]), x.shape[2])


def branch_on_length(x):
    return x * 2 if x.shape[1] > 100 else x


def branch_on_one_row(x):
    return x * 2 if x.shape[0] == 1 else x


def branch_on_two_sizes(x):
    return x * 2 if x.shape[0] > 5 and x.shape[1] > 20 else x


def untranslatable(x):
    return x + torch.special.bessel_j0(x)


def statuses(export):
    return [stage.status for stage in export.stages]


@pytest.mark.quick
def test_each_stage_runs_alone_and_can_be_looked_at():
    export = nb.stepwise(nb.tiny("llama"))
    assert [stage.name for stage in export.stages] == STAGES
    with pytest.raises(nb.Error, match="'plan' has not run"):
        export.plan  # noqa: B018
    for done, name in enumerate(STAGES, 1):
        stage = export.next()
        assert (stage.name, statuses(export).count("done")) == (name, done)
        assert name in str(stage)
        assert name in stage._repr_html_()
    assert "past_key_values.*.key x3" in str(export.plan)
    assert isinstance(export.programs["decoder"], torch.export.ExportedProgram)
    assert len(export.raw["decoder"].graph) > len(export.finish().bundle["decoder"].graph)
    with pytest.raises(nb.Error, match="Every stage has run"):
        export.next()


def test_verification_tries_single_and_many_empty_and_filled_and_padded():
    cases = [check.case for check in finished("gpt2").stages["verify"].result.checks]
    sizes = {axis: {case.sizes[axis] for case in cases} for axis in cases[0].sizes}
    assert sizes["batch_size"] >= {1, 3}
    assert sizes["sequence_length"] >= {1, 66}
    assert sizes["past_sequence_length"] >= {0, 9}
    assert any(case.padded for case in cases)


def test_the_record_says_which_patches_were_hit():
    assert [(use.name, use.hits) for use in exported("llama")[1].record.patches] == [("grouped_heads", 2)]
    assert [(use.name, use.hits) for use in exported("gpt2")[1].record.patches] == [("grouped_heads", 0)]


def test_a_patch_can_be_switched_off():
    export = nb.stepwise(nb.tiny("llama"))
    export.next()
    export.patches.disable("grouped_heads")
    session = export.finish()
    assert session.record.patches == ()
    assert op_types(session).count("Expand") == op_types(exported("llama")[1]).count("Expand") + 6


def test_after_a_failure_a_patch_lets_the_export_go_on():
    model = gpt2_with(branch_on_data).train()
    before, original = fingerprint(model), sdpa_attention.use_gqa_in_sdpa
    export = nb.stepwise(model)
    with pytest.raises(nb.Error, match=r"transformer\.h\.0\.mlp\.act \(test_stepwise\.py:\d+: return x \* 0 if"):
        export.finish()
    assert statuses(export) == ["done"] * 3 + ["failed"] + ["waiting"] * 3
    assert (fingerprint(model), sdpa_attention.use_gqa_in_sdpa) == (before, original)
    plan = export.plan
    export.patches.add(nb.Patch((Activation, "forward"), lambda self, x: x, "The branch is never taken."))
    session = export.finish()
    assert export.plan is plan
    assert (session.record.patches[-1].reason, session.record.patches[-1].hits) == ("The branch is never taken.", 1)
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("function", "stage", "message"),
    [
        (freeze_length, "capture", r"froze sequence_length at 3.*mlp\.act \(test_stepwise\.py:\d+: return x\.reshape"),
        (untranslatable, "translate", r"mlp\.act \(test_stepwise\.py:\d+: return self\.function.*bessel_j0"),
        (branch_on_length, "verify", r"sequence_length=101.*assumed sequence_length <= 100, in .*mlp\.act \(test_step"),
        (branch_on_two_sizes, "verify", r"batch_size=6, sequence_length=66.*assumed batch_size <= 5"),
        (branch_on_one_row, "verify", r"does not match PyTorch at batch_size=1,"),
    ],
)
def test_a_fault_is_named_with_its_module_and_line(function, stage, message):
    export = nb.stepwise(gpt2_with(function))
    with pytest.raises(nb.Error, match=message):
        export.finish()
    assert export.stages[stage].status == "failed"


def test_a_rotary_model_is_verified_past_its_declared_length_and_says_what_is_too_large():
    model = build_tiny_decoder("llama", num_hidden_layers=1, max_position_embeddings=32)
    model.model.layers[0].mlp.act_fn = Activation(branch_on_length)
    with pytest.raises(nb.Error, match="assumed sequence_length <= 100"):
        nb.export(model)
    model.model.layers[0].mlp.act_fn = Activation(lambda x: x * 2 if x.shape[1] > 5000 else x)
    (note,) = nb.export(model).record.notes
    assert note.startswith("Not verified at batch_size=2, sequence_length=5001")


def test_a_patch_that_changes_the_result_cannot_pass():
    original = GPT2MLP.forward
    wrong = nb.Patch((GPT2MLP, "forward"), lambda self, x: original(self, x) * 1.01, "Slightly off.")
    with pytest.raises(nb.Error, match="does not match PyTorch"):
        nb.export(build_tiny_decoder("gpt2", num_hidden_layers=1), patches=[wrong])
    assert GPT2MLP.forward is original


def test_an_interrupt_in_any_stage_leaves_the_model_unpatched_and_the_export_usable(monkeypatch):
    model = nb.tiny("gpt2").train()
    before, export, original = fingerprint(model), nb.stepwise(model), sdpa_attention.use_gqa_in_sdpa
    moments = {
        "load": "load",
        "plan": "running PyTorch transformer.h.1.mlp",
        "patch": "running with patches transformer.h.1.mlp",
        "capture": "tracing transformer.h.1.mlp",
        "translate": "decomposing",
        "clean up": "copying transformer.h.1.ln_1.weight",
        "verify": "running PyTorch transformer.h.1.mlp",
    }
    make_fx = lowering.make_fx
    monkeypatch.setattr(lowering, "make_fx", lambda *args: progress.report("decomposing") or make_fx(*args))
    for done, (stage, moment) in enumerate(moments.items()):
        with pytest.raises(KeyboardInterrupt), progress.listening(partial(interrupt_at, moment)):
            export.finish()
        assert (fingerprint(model), sdpa_attention.use_gqa_in_sdpa) == (before, original)
        assert statuses(export) == ["done"] * done + ["waiting"] * (7 - done)
        assert export.next().name == stage
    assert export.finish().parity().ok


def interrupt_at(moment, doing):
    if doing == moment:
        raise KeyboardInterrupt
