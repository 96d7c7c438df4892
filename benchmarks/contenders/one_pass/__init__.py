"""The tools for models of one pass. Here `load` returns a function from batches to the first output for each."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.common import THREADS

Batches = Sequence[Mapping[str, np.ndarray]]
Run = Callable[[Batches], list[np.ndarray]]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
VIT = "google/vit-base-patch16-224"
INPUTS = {
    MINILM: ("input_ids", "attention_mask", "token_type_ids"),
    MODERNBERT: ("input_ids", "attention_mask"),
    VIT: ("pixel_values",),
}


def load_pytorch_model(model: str) -> Callable:
    import transformers

    if model == VIT:
        return transformers.AutoModelForImageClassification.from_pretrained(model).eval()
    # BERT's pooler is no part of a sentence embedding.
    settings = {"add_pooling_layer": False} if model == MINILM else {}
    return transformers.AutoModel.from_pretrained(model, **settings).eval()


def load_onnx_file(file: Path) -> Run:
    """Plain ONNX Runtime, with its default settings."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options)
    return lambda batches: [session.run(None, dict(batch))[0] for batch in batches]
