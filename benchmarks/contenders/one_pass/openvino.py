"""OpenVINO in float32, converted straight from PyTorch."""

import sys
from pathlib import Path

from benchmarks.common import THREADS
from benchmarks.contenders.one_pass import INPUTS, VIT, Run, load_pytorch_model

# Where this package cannot be imported, OpenVINO sends no usage data. Its own opt-out writes to the home folder.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402


def convert(model: str, folder: Path, variant: str) -> None:
    import torch

    example = torch.zeros(2, 3, 224, 224) if model == VIT else torch.tensor([[1] * 9, [1] * 5 + [0] * 4])
    inputs = {name: example.clone() for name in INPUTS[model]}
    converted = openvino.convert_model(load_pytorch_model(model), example_input=inputs)
    if model == VIT:
        converted.reshape([-1, *example.shape[1:]])
    openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)


def load(model: str, folder: Path, variant: str) -> Run:
    # On a CPU with AMX, the default precision is bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    request = openvino.Core().compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    # The conversion keeps the order of the inputs, but not all of their names.
    return lambda batches: [request.infer([batch[name] for name in INPUTS[model]])[0] for batch in batches]
