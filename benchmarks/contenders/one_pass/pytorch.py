from pathlib import Path

import torch

from benchmarks.common import THREADS
from benchmarks.contenders.one_pass import Batches, Run, load_pytorch_model


def convert(model: str, folder: Path, variant: str) -> None:
    folder.mkdir()


def load(model: str, folder: Path, variant: str) -> Run:
    torch.set_num_threads(THREADS)
    loaded = load_pytorch_model(model)

    @torch.inference_mode()
    def run(batches: Batches) -> list:
        return [loaded(**{name: torch.tensor(each) for name, each in batch.items()})[0].numpy() for batch in batches]

    return run
