"""Real files from other exporters, and what other tools do to them."""

import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download

from nbtools.graph.analysis.sizes import account_sizes
from nbtools.graph.diff import compare
from nbtools.graph.io.reading import read_model

pytestmark = pytest.mark.hub


def minilm(file="model.onnx"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def voice(name):
    return hf_hub_download("rhasspy/piper-voices", f"en/en_US/{name}/medium/en_US-{name}-medium.onnx")


def diff_of_files(before, after):
    return compare({"model": read_model(before)}, {"model": read_model(after)})


def test_a_whole_run_of_onnx_runtimes_optimiser_fits_on_one_screen(tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(minilm(), options, providers=["CPUExecutionProvider"])
    lines = str(diff_of_files(minilm(), tmp_path / "optimised.onnx")).splitlines()
    assert len(lines) <= 12
    assert "  6 nodes -> BiasGelu, in encoder.layer.*.intermediate, x6" in lines


def test_quantizing_rewrites_each_of_the_36_projections():
    diff = diff_of_files(minilm(), minilm("model_quantized.onnx"))
    assert sum(group.count for group in diff.groups if "MatMulInteger" in group.summary) == 36
    assert diff.bytes_after < 0.3 * diff.bytes_before


def test_two_voices_differ_only_in_their_weights():
    diff = diff_of_files(voice("ljspeech"), voice("john"))
    assert {group.summary.partition(": ")[2].partition(" (")[0] for group in diff.groups} == {"weight changed"}
    assert len(diff.groups) <= 20


def test_the_largest_weight_of_an_encoder_is_its_vocabulary():
    largest = account_sizes({"model": read_model(minilm())}).largest[0]
    assert (largest.module, largest.type) == ("embeddings.word_embeddings", "float32[30522, 384]")
