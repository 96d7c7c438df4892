from pathlib import Path

import torch
import transformers

from benchmarks.common import THREADS
from benchmarks.contenders import Generate, kind_of


def convert(model: str, folder: Path, variant: str) -> None:
    folder.mkdir()


def load(model: str, folder: Path, variant: str) -> Generate:
    torch.set_num_threads(THREADS)
    loaded = getattr(transformers, f"AutoModelFor{kind_of(model)}").from_pretrained(model, dtype=torch.float32)
    return lambda task: loaded.generate(**task.keywords())[0, -task.new :].tolist()
