from pathlib import Path

import onnxruntime
import optimum.onnxruntime
import torch
from optimum.exporters.onnx import main_export

from benchmarks.common import THREADS
from benchmarks.contenders import Generate, kind_of

_TASKS = {
    "CausalLM": "text-generation",
    "Seq2SeqLM": "text2text-generation",
    "SpeechSeq2Seq": "automatic-speech-recognition",
}


def convert(model: str, folder: Path, variant: str) -> None:
    # O2 is the highest level that is exact. O3 approximates GELU, and O4 is for a GPU.
    main_export(model, folder, task=f"{_TASKS[kind_of(model)]}-with-past", optimize="O2", do_validation=False)


def load(model: str, folder: Path, variant: str) -> Generate:
    # With a second thread, PyTorch and ONNX Runtime would take turns at spinning on the core that the other needs.
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    loaded = _model_class(model).from_pretrained(folder, session_options=options)
    return lambda task: loaded.generate(**task.keywords())[0, -task.new :].tolist()


def _model_class(model: str) -> type:
    return getattr(optimum.onnxruntime, f"ORTModelFor{kind_of(model)}")
