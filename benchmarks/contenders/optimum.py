from pathlib import Path

import onnxruntime
import optimum.onnxruntime
import torch

from benchmarks.common import THREADS
from benchmarks.contenders import Generate, kind_of


def convert(model: str, folder: Path, variant: str) -> None:
    _model_class(model).from_pretrained(model, export=True).save_pretrained(folder)


def load(model: str, folder: Path, variant: str) -> Generate:
    # With a second thread, PyTorch and ONNX Runtime would take turns at spinning on the core that the other needs.
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    loaded = _model_class(model).from_pretrained(folder, session_options=options)
    return lambda task: loaded.generate(**task.keywords())[0, -task.new :].tolist()


def _model_class(model: str) -> type:
    return getattr(optimum.onnxruntime, f"ORTModelFor{kind_of(model)}")
