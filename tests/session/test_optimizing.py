import onnxruntime
import pytest

from nbtools import surgery as S
from nbtools.runtime.runner import Runner
from tests.models import batch, exported, op_types
from tests.surgery.attention.cases import MODELS, assert_generates_the_same, assert_runs_the_same, opened


def names(steps):
    return [step.surgery.name for step in steps]


@pytest.mark.parametrize("name", MODELS)
def test_keeps_pytorchs_tokens_and_all_the_logits_of_run(name):
    model, session = opened(name)
    steps = names(session.optimize())
    # That model's head size rules out GroupQueryAttention.
    assert (steps[-1], "shared_buffer" in steps) == ("last_token_logits", name != "alibi")
    assert_runs_the_same(model, session)
    assert_generates_the_same(model, session)


@pytest.mark.quick
def test_each_surgery_is_a_step_and_a_second_call_adds_none():
    _, session = opened("llama")
    steps = names(session.optimize())
    assert steps[-5:] == ["fuse_norms", "pack_qkv", "group_query_attention", "shared_buffer", "last_token_logits"]
    assert (session.optimize(), names(session.history)) == ([], steps)


def test_generation_asks_for_the_last_logits_only(monkeypatch):
    _, session = opened("gpt2")
    session.optimize()
    shapes, run = [], Runner.run

    def noting(*args, **kwargs):
        shapes.append((results := run(*args, **kwargs))["logits"].shape[1])
        return results

    monkeypatch.setattr(Runner, "run", noting)
    session.generate(**batch(1, 5), max_new_tokens=1)
    session.run(**batch(1, 5))
    assert shapes == [1, 5]


@pytest.mark.parametrize(
    "chosen", [S.indirect_cache(), S.static_cache(9, 24), S.multi_head_attention()], ids=lambda each: each.name
)
def test_what_the_user_chose_stays(chosen):
    model, session = opened("gpt2", chosen)
    session.optimize()
    assert "GroupQueryAttention" not in op_types(session)
    assert_generates_the_same(model, session)


def test_whisper_can_still_give_its_cross_attention():
    _, session = exported("whisper")
    session.optimize()
    assert session.apply(S.output_cross_attention()).matched == 3


def test_the_recipe_for_cuda_has_no_half_precision_kernel(monkeypatch):
    model, session = opened("llama")
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    session.configure(device="cuda")
    assert names(session.optimize())[-2:] == ["multi_head_attention", "last_token_logits"]
    session.configure(device="cpu")
    assert_generates_the_same(model, session)


def test_an_encoder_keeps_its_three_projections_on_the_cpu():
    _, session = exported("wav2vec2")
    assert session.preview(S.pack_qkv()).matched
    assert "pack_qkv" not in names(session.optimize())
