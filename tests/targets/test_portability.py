"""What older ONNX Runtimes make of our graphs: the right tokens, or an error on loading."""

import json

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools.runtime import runner
from tests.models import assert_close, batch, logits_of, op_types
from tests.targets import consumers
from tests.targets.saves import STEPS, make_jobs, prepare, read_manifest, up_to_the_end

PORTABLE = [
    *(f"{name}{steps}" for name in ("llama", "gpt2", "mistral", "falcon", "opt", "t5") for steps in ("", ", optimize")),
    *("llama@18, optimize", "bart, optimize", "t5@merged, optimize", "llama, multi-head"),
    *(
        "llama, optimize, 8 bits",
        "llama, optimize, 4 bits",
        "llama, optimize, mixed",
        "llama, optimize, 4 bits, float16",
        "t5, 4 bits",
    ),
    *("mamba", "mamba2", "qwen3_next", "mixtral, optimize"),
]
RAISED = {
    "llama, static": "1.25",
    "llama, optimize, static": "1.24",
    "mamba2, recurrence": "1.25",
    "gpt2, operator": "1.27",
    "gpt2, multi-head, shared": "1.31",
    "llama, indirect": "1.31",
    "t5, masked": "1.31",
}
OLD = [consumers.OLDEST_RUNTIME, "onnxruntime==1.30.0"]
LOAD = "import glob, onnxruntime; [onnxruntime.InferenceSession(file) for file in glob.glob('*.onnx')]"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return make_jobs(PORTABLE, tmp_path_factory.mktemp("saves"), "onnxruntime")


@pytest.mark.hub
@pytest.mark.parametrize("runtime", [*OLD, None])
def test_a_padded_batch_gets_the_right_tokens_with_no_warning(jobs, runtime):
    program = (consumers.PROGRAMS / "on_onnxruntime.py").read_text()
    process = consumers.start_python(program, consumers.PROGRAMS, runtime, stdin=json.dumps(jobs[0]))
    found = map(up_to_the_end, json.loads(consumers.output_of(process)))
    assert dict(zip(PORTABLE, found, strict=True)) == dict(zip(PORTABLE, map(up_to_the_end, jobs[1]), strict=True))
    # A virtual machine's CPU or devices may draw warnings of their own.
    assert [
        line for line in process.stderr.splitlines() if "device_discovery" not in line and "cpuid" not in line
    ] == []


@pytest.mark.quick(case=["llama", "llama, optimize"])
@pytest.mark.parametrize("case", PORTABLE)
def test_these_need_only_the_oldest_runtime(case):
    _, session = prepare(case)
    assert session.lowest_runtime == "1.23"
    assert "Needs ONNX Runtime 1.23 or later." in str(session)
    assert not [note for step in session.history for note in step.notes if "lowest runtime" in note]


@pytest.mark.hub
@pytest.mark.parametrize(("case", "version"), RAISED.items())
def test_a_step_that_raises_the_lowest_runtime_says_so_and_older_ones_refuse_the_file(tmp_path, case, version):
    _, session = prepare(case)
    assert f"now needs ONNX Runtime {version} or later, for " in session.history[-1].notes[-1]
    assert session.lowest_runtime == read_manifest(session.save(tmp_path))["lowest_runtime"] == version
    assert f"ONNX Runtime {version} or later" in (tmp_path / "README.md").read_text()
    for runtime in OLD:
        process = consumers.start_python(LOAD, tmp_path, runtime)
        assert process.returncode == (runtime < f"onnxruntime=={version}"), process.stderr
    session.undo()
    assert session.lowest_runtime == "1.23"


def test_a_runtime_that_is_too_old_is_refused_before_it_can_crash(monkeypatch):
    _, session = prepare("gpt2, multi-head, shared")
    monkeypatch.setattr(runner.ort, "__version__", "1.30.0")
    with pytest.raises(nb.Error, match=r"needs ONNX Runtime 1\.31 or later, .* and 1\.30\.0 is installed"):
        session.run(input_ids=[[5, 6]])


def test_optimize_leaves_the_cache_dynamic_where_only_a_newer_runtime_could_share_it():
    session = nb.export(nb.tiny("gpt2", n_embd=48, n_layer=1))
    session.optimize()
    assert (session.lowest_runtime, session.bundle.cache.layout) == ("1.23", "dynamic")
    session.apply(STEPS["shared"])
    assert session.lowest_runtime == "1.31"


@pytest.mark.quick
@pytest.mark.parametrize("case", ["llama, optimize", "llama, shared 32"])
def test_a_batch_adds_several_tokens_to_a_filled_cache(case):
    model, session = prepare(case)
    ids, mask = batch(3, 9, padded=True).values()
    first = session.run(input_ids=ids[:, :5], attention_mask=mask[:, :5], use_cache=True)
    second = session.run(input_ids=ids[:, 5:], attention_mask=mask, cache=first["cache"])
    assert_close(second["logits"], logits_of(model, input_ids=ids, attention_mask=mask)[:, 5:])
    assert second["cache"][0][0].shape[::2] == (3, 9)


def test_rows_that_run_one_by_one_share_the_frequencies_of_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = nb.tiny("llama", max_position_embeddings=8, rope_parameters=rope, num_hidden_layers=2)
    session = nb.export(model)
    session.optimize()
    assert "GroupQueryAttention" in op_types(session)
    ids, mask = batch(3, 14, padded=True).values()
    positions = (mask.cumsum(1) - 1) * mask
    first = {"input_ids": ids[:, :5], "attention_mask": mask[:, :5], "position_ids": positions[:, :5]}
    second = {"input_ids": ids[:, 5:], "attention_mask": mask, "position_ids": positions[:, 5:]}
    with torch.no_grad():
        expected = model(**second, cache=(cache := model(**first, use_cache=True).cache))
    found = session.run(**second, cache=session.run(**first, use_cache=True)["cache"])
    assert_close(found["logits"], expected.logits.numpy())
    np.testing.assert_allclose(found["cache"][0][0], cache.layers[0].keys, atol=5e-5)
