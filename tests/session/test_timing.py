"""`benchmark` and `profile`. Nothing here depends on how long anything really takes."""

import itertools
import time

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.runtime.runner import Runner
from nbtools.session.benchmark import _time_work
from nbtools.tasks.task import Work
from tests.models import batch, exported
from tests.widgets.files import silu_file


@pytest.fixture
def one_second_a_run(monkeypatch):
    """A clock that moves only when a graph runs."""
    clock, run = [0.0], Runner.run

    def counted(*args, **kwargs):
        clock[0] += 1
        return run(*args, **kwargs)

    reading = itertools.count()
    monkeypatch.setattr(Runner, "run", counted)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0] + 1e-9 * next(reading))


@pytest.mark.parametrize(("name", "prompt_runs"), [("gpt2", 1), ("t5", 2)])
def test_the_prompt_is_timed_apart_from_the_tokens_after_it(one_second_a_run, name, prompt_runs):
    _, session = exported(name)
    *_, row = session.benchmark(**batch(3, 5), max_new_tokens=6, repeats=2).rows
    assert (row.prompt_time, row.latency, row.tokens_per_second) == pytest.approx((prompt_runs, prompt_runs + 5, 3))


def test_a_call_that_is_nearly_all_prompt_has_no_rate(monkeypatch):
    clock = [0.0]

    def take(seconds, tokens):
        clock[0] += seconds
        return tokens

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    row = _time_work("start", 0, Work("", lambda: take(101, 20), lambda: take(100, 5)), repeats=2)
    assert (row.latency, row.tokens_per_second, "Raise max_new_tokens" in row.remark) == (101, None, True)


def test_each_step_has_a_row_beside_pytorch_and_nothing_is_changed():
    model, session = exported("gpt2")
    session.configure(threads=2)
    for surgery in (S.fuse_norms(), S.pad_vocab(multiple=512), S.generation_loop()):
        session.apply(surgery)
    threads, bundle = torch.get_num_threads(), session.bundle
    result = session.benchmark(max_new_tokens=4, repeats=1)
    pytorch, start, _, padded, _ = result.rows
    assert [row.name for row in result.rows] == ["PyTorch", "start", "1 fuse_norms", "2 pad_vocab", "3 generation_loop"]
    assert all(row.latency > 0 and row.prompt_time > 0 for row in result.rows)
    assert pytorch.size == 4 * model.num_parameters() == pytest.approx(start.size, rel=0.01)
    assert padded.size - start.size == pytest.approx((512 - 259) * 32 * 4, abs=100)
    assert (torch.get_num_threads(), session.bundle) == (threads, bundle)
    assert "4 new tokens; cpu, threads=2" in str(result)
    assert [label.get_text() for label in result.plot().axes[0].get_yticklabels()] == [row.name for row in result.rows]


def test_with_no_pytorch_model_it_says_so_and_a_reference_adds_the_row(tmp_path):
    model, session = exported("whisper")
    loaded = nb.load(session.save(tmp_path))
    alone = loaded.benchmark(max_new_tokens=3, repeats=1)
    assert [row.name for row in alone.rows] == ["start"]
    assert "no row for PyTorch" in str(alone)
    assert loaded.benchmark(max_new_tokens=3, repeats=1, reference=model).rows[0].name == "PyTorch"


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_the_default_work_fits_a_short_cache(name):
    _, session = exported(name)
    session.apply(S.shared_buffer(max_length=12))
    assert all(row.latency for row in session.benchmark(repeats=1).rows)
    assert session.profile().seconds > 0


def test_a_step_that_cannot_run_keeps_its_row_with_the_reason():
    @S.define
    def unknown_operator(draft):
        draft.allow_load_failure()
        node = next(draft.nodes("Tanh"))
        node.domain, node.op_type = "custom", "Sqrt3"

    _, session = exported("gpt2")
    session.apply(unknown_operator())
    result = session.benchmark(max_new_tokens=2, repeats=1)
    assert (result.rows[-1].latency, "Sqrt3" in result.rows[-1].remark) == (None, True)
    assert "not timed" in [text.get_text() for text in result.plot().axes[0].texts]


def test_a_model_that_does_not_generate_has_a_latency(one_second_a_run, tmp_path):
    for session, rows in ((exported("bert")[1], 2), (nb.load(silu_file(tmp_path / "toy.onnx")), 1)):
        result = session.benchmark(repeats=1)
        assert len(result.rows) == rows
        assert (result.rows[-1].latency, result.rows[-1].tokens_per_second) == (pytest.approx(1), None)
        assert "Tokens/s" not in str(result)


@pytest.mark.parametrize(
    ("call", "keywords", "message"),
    [
        ("benchmark", {"repeats": 0}, "repeats must be"),
        ("benchmark", {"max_new_tokens": 10**6}, "positions"),
        ("benchmark", {"num_beam": 2}, "num_beams"),
        ("benchmark", {"max_length": 20}, "max_new_tokens"),
        ("profile", {"max_new_tokens": 1000}, "up to 64"),
    ],
)
def test_a_bad_setting_is_refused(call, keywords, message):
    with pytest.raises(nb.Error, match=message):
        getattr(exported("gpt2")[1], call)(**keywords)


def test_a_profile_counts_one_call_and_traces_each_kernel_to_its_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile = exported("bart")[1].profile(max_new_tokens=4)
    calls = {(each.part, each.module): each.calls for each in profile.kernels}
    assert (calls["encoder", "model.encoder.layers.1.fc1"], calls["decoder", "model.decoder.layers.1.fc1"]) == (1, 4)
    assert calls["decoder", "model.decoder.layers.2.final_layer_norm"] == 4
    assert "model.decoder.layers.*.fc1" in profile.by_module
    assert sum(profile.by_module.values()) == pytest.approx(sum(profile.by_operator.values()))
    assert 0 < profile.seconds <= profile.latency
    assert "Attention" in profile._repr_html_()
    assert (len(profile.plot().axes), list(tmp_path.iterdir())) == (2, [])


def test_a_loop_is_not_charged_for_the_nodes_inside_it():
    _, session = exported("gpt2")
    session.apply(S.generation_loop())
    profile = session.profile(max_new_tokens=8)
    assert {"Loop", "Gemm"} <= profile.by_operator.keys()
    assert profile.seconds <= profile.latency


def test_a_foreign_file_is_profiled_on_the_given_arrays(tmp_path):
    session = nb.load(silu_file(tmp_path / "toy.onnx"))
    (value,) = session.bundle["model"].graph.inputs
    x = np.ones([size if isinstance(size, int) else 5 for size in value.shape])
    assert str(list(x.shape)) in session.profile({value.name: x}).work
