"""Align a transcript's tokens with the audio, from Whisper's token timestamps and cross-attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.generation.configs import Configs
from nbtools.generation.request import Request
from nbtools.generation.result import Alignment

FRAMES_PER_POSITION = 2
"""The stride of the encoder's second convolution."""

_SECONDS_PER_POSITION = 0.02


def build_alignment(output: Mapping[str, Any], row: int, request: Request, configs: Configs) -> Alignment:
    """Build the alignment of one row of what Whisper's `generate` returned."""
    features = request.inputs["input_features"]
    mask = request.inputs.get("attention_mask")
    recording = row * len(features) // len(output["sequences"])
    spectrogram = features[recording, :, : None if mask is None else mask[recording].sum()]
    tokens = output["sequences"][row].numpy()
    # Whisper numbers its special tokens and timestamps from the end token up.
    spoken = np.flatnonzero(tokens < np.min(request.settings["eos_token_id"]))
    attention = None
    if "segments" in output and not request.uses_beams and spoken.size:
        heads = request.settings["alignment_heads"]
        segments = [_average_attention(segment, heads, spectrogram.shape[1]) for segment in output["segments"][row]]
        attention = np.concatenate(segments)[spoken]
    decode = str if configs.tokenizer is None else configs.tokenizer.decode
    labels = [decode([token]) for token in tokens[spoken].tolist()]
    times = output["token_timestamps"][row].numpy()[spoken]
    return Alignment(labels, times, spectrogram, _SECONDS_PER_POSITION / FRAMES_PER_POSITION, attention)


def _average_attention(segment: Mapping[str, Any], heads: list[list[int]], frames: int) -> np.ndarray:
    """Average the alignment heads for each token of `segment`, as (token, frame of the whole recording)."""
    window = segment["result"]
    first, last = segment["idxs"]
    attention = np.zeros((len(segment["tokens"]), frames), np.float32)
    if not len(attention):
        return attention
    per_step = [
        np.mean([step[layer][0, head].numpy() for layer, head in heads], axis=0) for step in window["cross_attentions"]
    ]
    rows = np.concatenate(per_step)[first:last][: len(attention)].repeat(FRAMES_PER_POSITION, axis=1)
    offset = float(segment["token_timestamps"][0] - window["token_timestamps"][first])
    start = min(frames, round(offset / _SECONDS_PER_POSITION * FRAMES_PER_POSITION))
    attention[: len(rows), start : start + rows.shape[1]] = rows[:, : frames - start]
    return attention
