"""The shrinker, the sweep's judge, and a seeded sample of the sweep itself."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import nbtools as nb
from benchmarks.sweep import isolation, judging
from benchmarks.sweep.__main__ import main
from benchmarks.sweep.page import shorten_cause
from benchmarks.sweep.results import Outcome, load_results
from nbtools.models.common.shrinking import shrink_config
from tests.models import altered, exported

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="The sweep forks its workers, and caps their memory.")


def test_a_shrunk_config_keeps_one_layer_of_each_type():
    assert shrink_config("gemma3_text").layer_types == ["sliding_attention", "full_attention"]
    assert shrink_config("qwen3_next").layer_types == ["linear_attention", "full_attention"]
    assert shrink_config("mllama").text_config.cross_attention_layers == [1]
    assert shrink_config("gemma3_text", num_hidden_layers=4).layer_types == ["sliding_attention", "full_attention"] * 2


def test_tiny_shrinks_nested_configs_and_takes_settings_for_them():
    config = nb.tiny("llava", text_config={"num_hidden_layers": 1}).config
    assert (config.text_config.num_hidden_layers, config.text_config.hidden_size) == (1, 64)
    assert (config.vision_config.num_hidden_layers, config.vision_config.hidden_size) == (2, 64)
    assert 259 <= config.image_token_id < config.text_config.vocab_size
    with pytest.raises(nb.Error, match="Did you mean 'hidden_size'"):
        nb.tiny("llava", text_config={"hiden_size": 8})


def test_tiny_gives_the_same_weights_on_every_call():
    first, second = (nb.tiny("olmo2").state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_judge_does_not_trust_the_export(monkeypatch):
    model, session = exported("llama")
    monkeypatch.setattr(nb, "export", lambda _: session)
    monkeypatch.setattr(judging, "build_shrunk_model", lambda *_: model)
    assert judging.judge_architecture("causal", "llama") == (Outcome.EXACT, "")
    model = altered(model, "model.norm.weight", lambda weight: weight * 1.001)
    assert judging.judge_architecture("causal", "llama")[0] == Outcome.WRONG


def test_a_cause_loses_its_source_line_and_its_advice():
    cause = "Tracing failed in a.b (transformers/x.py:7: y = f(z)): It reads | a value. Add a patch."
    assert shorten_cause(cause) == r"Tracing failed in a.b: It reads \| a value."


@needs_fork
def test_a_seeded_sample_is_exact_and_a_second_call_resumes(tmp_path, capsys):
    sample = ["--results", str(tmp_path), "--mapping", "causal", "--mapping", "masked-lm", "--sample", "4", "--seed=4"]
    command = [sys.executable, "-m", "benchmarks.sweep", *sample]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    outcomes = [result.outcome for result in load_results(tmp_path).values()]
    # Another version of transformers gives another sample, which may have one that is refused.
    assert len(outcomes) == 4 and outcomes.count(Outcome.EXACT) >= 3
    with mock.patch.dict(os.environ):
        assert main([*sample, "--page", str(tmp_path / "page.md")]) == 0
    assert capsys.readouterr().out == ""
    assert f" | {outcomes.count(Outcome.EXACT)} (" in (tmp_path / "page.md").read_text().partition("| All")[2]


def never_end():
    while True:
        pass


@needs_fork
@pytest.mark.parametrize(
    ("work", "outcome"), [(never_end, Outcome.OVER_LIMIT), (lambda: bytearray(2**30), Outcome.CRASHED)]
)
def test_a_process_ends_at_its_cap_on_time_or_memory(work, outcome, monkeypatch):
    def judge(mapping, model_type, on_runnable, build_only):
        on_runnable()
        work()
        return Outcome.EXACT, ""

    monkeypatch.setattr(isolation, "judge_architecture", judge)
    assert isolation.judge_in_child("causal", "llama", seconds=1, gigabytes=0.2)[0] == outcome
