"""The CUDA provider against PyTorch on the CPU. These tests need a GPU and onnxruntime-gpu, and are skipped without."""

import copy
import subprocess
import sys

import onnxruntime as ort
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli import main
from nbtools.models.common.tiny import build_tiny_decoder
from tests.models import FORWARD, MULTIMODAL, TINY, batch, exported, op_types, prompts_for
from tests.surgery.attention.cases import assert_generates_the_same, assert_runs_the_same

if "CUDAExecutionProvider" not in ort.get_available_providers():
    pytest.skip("needs a GPU and onnxruntime-gpu", allow_module_level=True)

# CUDA's kernels for one token take head sizes of 32, 64 and 128 only.
_WIDE_HEADS = {
    "gpt2": lambda: build_tiny_decoder("gpt2", hidden_size=64, num_attention_heads=2, num_hidden_layers=2),
    "llama": lambda: nb.tiny("llama", head_dim=32, num_hidden_layers=2),
    "t5": lambda: nb.tiny("t5", d_kv=32),
}
CACHES = {
    "multi_head_attention": S.multi_head_attention,
    "group_query_attention": S.group_query_attention,
    "shared_buffer": S.shared_buffer,
    "indirect_cache": S.indirect_cache,
    "masked_multi_head": lambda: S.indirect_cache(operator="DecoderMaskedMultiHeadAttention"),
    "static_cache": lambda: S.static_cache(slots=9, max_length=48),
    "split_prefill": S.split_prefill,
}


def on_gpu(name):
    model, session = exported(name)
    session.configure(device="cuda")
    return model, session


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Opens a model with heads of a real model's size on the GPU."""
    saved = {}

    def open_on_gpu(name, *surgeries):
        if name not in saved:
            model = _WIDE_HEADS[name]()
            saved[name] = model, nb.export(model).save(tmp_path_factory.mktemp(name))
        session = nb.load(saved[name][1])
        session.configure(device="cuda")
        for surgery in surgeries:
            session.apply(surgery)
        return saved[name][0], session

    return open_on_gpu


@pytest.mark.parametrize(
    "name", [*TINY, *FORWARD, *MULTIMODAL, "mamba", "mamba2", "qwen3_5_text", "mixtral", "deepseek_v3"]
)
def test_every_family_passes_parity_before_and_after_optimize(name):
    _, session = on_gpu(name)
    assert (parity := session.parity()).finding == "rounding", parity.verdict
    session.optimize()
    assert (parity := session.parity()).finding == "rounding", parity.verdict


@pytest.mark.parametrize("name", _WIDE_HEADS)
@pytest.mark.parametrize("cache", CACHES)
def test_every_cache_gives_pytorchs_tokens_and_logits(wide, name, cache):
    model, session = wide(name, CACHES[cache]())
    assert_generates_the_same(model, session)
    assert_runs_the_same(model, session)


def test_the_kernel_that_only_cuda_has_gives_pytorchs_tokens(wide):
    model, session = wide("gpt2", S.indirect_cache(operator="DecoderMaskedSelfAttention"))
    assert "DecoderMaskedSelfAttention" in op_types(session)
    assert_generates_the_same(model, session)
    assert_runs_the_same(model, session)


@pytest.mark.parametrize("name", _WIDE_HEADS)
def test_a_model_that_was_optimized_for_the_cpu_runs_on_the_gpu(wide, name):
    model, session = wide(name)
    session.configure(device="cpu")
    session.optimize()
    session.configure(device="cuda")
    assert_generates_the_same(model, session)


def test_continuous_batching_gives_each_prompt_its_own_tokens(wide):
    model, session = wide("llama", S.static_cache(slots=2, max_length=48))
    prompts = [batch(1, length, seed=length)["input_ids"] for length in (3, 9, 5, 2)]
    results = session.generate_many([ids[0].tolist() for ids in prompts], max_new_tokens=[4, 9, 2, 7])
    for ids, result, count in zip(prompts, results, [4, 9, 2, 7], strict=True):
        assert result.sequences.tolist() == model.generate(ids, max_new_tokens=count).tolist()


@pytest.mark.parametrize("cache", ["multi_head_attention", "shared_buffer"])
def test_speculative_decoding_gives_pytorchs_tokens(wide, cache):
    model, session = wide("llama", CACHES[cache]())
    arguments = {**batch(1, 7), "max_new_tokens": 30, "no_repeat_ngram_size": 3}
    result = session.generate(**arguments, assistant_model=session.preview(S.quantize_weights()))
    assert result.sequences.tolist() == model.generate(**arguments).tolist()
    assert result.drafts[0].accepted.any()


@pytest.mark.parametrize("name", _WIDE_HEADS)
@pytest.mark.parametrize("cache", [None, "multi_head_attention", "shared_buffer"])
@pytest.mark.parametrize("lossy", ["to_float16", "quantize_weights", "quantize_dynamic"])
def test_a_lossy_step_stays_within_budget(wide, name, cache, lossy):
    model, session = wide(name, *([CACHES[cache]()] if cache else []), getattr(S, lossy)())
    assert (parity := session.parity(reference=model)).ok, parity.verdict


@pytest.mark.parametrize("name", _WIDE_HEADS)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("single_file", ["generation_loop", "generation_op", "masked_attention"])
def test_a_single_file_gives_pytorchs_tokens(wide, name, beams, single_file):
    settings = {"num_beams": beams, "no_repeat_ngram_size": 2}
    if single_file == "masked_attention":
        surgery = S.generation_op(**settings, device="cuda", shared_buffer=True, masked_attention=True)
    else:
        surgery = getattr(S, single_file)(**settings)
    model, session = wide(name, surgery)
    prompts = {**prompts_for(model, 3), "max_new_tokens": 9}
    assert session.generate(**prompts).sequences.tolist() == model.generate(**prompts, **settings).tolist()


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize(
    "flags",
    ["", "-p fp16 --use_sln_strict_mode", "-p fp16 --past_present_share_buffer --use_decoder_masked_attention"],
)
def test_convert_generation_tests_its_file_on_the_gpu(name, flags, tmp_path, capsys):
    model = _WIDE_HEADS[name]()
    model.save_pretrained(tmp_path / "model")
    model.nbtools_processor.save_pretrained(tmp_path / "model")
    given = ["-m", str(tmp_path / "model"), "--model_type", name, "--output", str(tmp_path / "out" / "a.onnx")]
    code = main(
        ["convert-generation", *given, "--max_length", "14", "--use_gpu", "--torch_performance", *flags.split()]
    )
    said = "".join(capsys.readouterr())
    assert code == 0, said
    assert "ONNX Runtime latency on the cuda" in said


@pytest.mark.parametrize("cache", ["multi_head_attention", "shared_buffer"])
def test_the_diagnostic_calls_run_on_the_gpu(wide, cache):
    model, session = wide("llama", CACHES[cache]())
    ids = batch(1, 6)
    with torch.no_grad():
        torch.testing.assert_close(
            torch.tensor(session.inspect(**ids)["logits"]), model(**ids).logits, atol=5e-5, rtol=0
        )
    assert session.profile(max_new_tokens=3).by_operator
    assert session.view(overlay="time") is not None
    assert session.benchmark(reference=model, repeats=1, max_new_tokens=3).rows
    broken = copy.deepcopy(model)
    broken.model.layers[1].mlp.up_proj.weight.data *= 2
    assert session.parity(reference=broken).locate().module.startswith("model.layers.1.mlp")


def test_a_live_model_on_the_gpu_is_exported_and_stays_there():
    model = nb.tiny("llama").to("cuda", torch.bfloat16)
    assert nb.export(model).parity().ok
    assert (model.device.type, model.dtype) == ("cuda", torch.bfloat16)


def test_cuda_starts_in_a_process_that_has_not_imported_torch(tmp_path):
    """CUDA's libraries often come only with torch's packages, where the system's loader does not look."""
    exported("resnet")[1].save(tmp_path)
    program = (
        "import sys, numpy, nbtools as nb; s = nb.load(sys.argv[1]); s.configure(device='cuda');"
        "s.run(pixel_values=numpy.zeros((1, 3, 32, 32), 'float32')); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.onnx"], check=True)
