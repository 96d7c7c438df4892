"""One step and one forward pass of MusicGen's graphs. This module does not import torch."""

from __future__ import annotations

import numpy as np

from nbtools.base.errors import Error
from nbtools.data.inputs import Arrays
from nbtools.runtime.audio import get_audio_spec, run_checked_step
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine

CODEC = "codec"


def split_codebooks(token_ids: np.ndarray, rows: int, codebooks: int) -> np.ndarray:
    """Reshape transformers' (batch * codebooks, length) into the graph's (batch, codebooks, length)."""
    if len(token_ids) != rows * codebooks:
        raise Error(
            f"decoder_input_ids has {len(token_ids)} rows. It needs {rows * codebooks}: one for each of the "
            f"{codebooks} codebooks of each text."
        )
    return token_ids.reshape(rows, codebooks, -1)


def decode_codes(engine: Engine, decoder: Decoder, codes: np.ndarray, mask: np.ndarray | None = None) -> Arrays:
    """Feed `codes`, of shape (batch, codebooks, length), at the decoder's next positions."""
    rows, _, length = codes.shape
    return run_checked_step(engine, decoder, {"input_codes": codes}, (rows, length), mask)


def run_codec(engine: Engine, codes: np.ndarray) -> np.ndarray:
    """Turn the codes of one channel into a waveform."""
    return engine.run(CODEC, audio_codes=codes)["audio_values"]


def run_decoder(engine: Engine, decoder: Decoder, arrays: Arrays) -> Arrays:
    """Compute what the PyTorch model's `forward` does after its encoder."""
    codebooks = get_audio_spec(engine.bundle).codebooks
    codes = split_codebooks(arrays["decoder_input_ids"], len(arrays["input_ids"]), codebooks)
    outputs = decode_codes(engine, decoder, codes, arrays.get("decoder_attention_mask"))
    return {**outputs, "logits": np.concatenate(outputs["logits"])}
