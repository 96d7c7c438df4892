"""Check an export of MusicGen against the model's own `generate`: the logits of each step, and the audio."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from nbtools.bundle.bundle import Bundle
from nbtools.conversion.plan import Case
from nbtools.conversion.verification.checks import Check, Verification
from nbtools.conversion.verification.generation import (
    GENERATE,
    NEW_TOKENS,
    choose_settings,
    compare_searches,
    record_own_generate,
)
from nbtools.conversion.verification.lockstep import Follower, call_own_generate
from nbtools.data.inputs import Arrays
from nbtools.generation.configs import Configs
from nbtools.models.common.audio_verification import compare_output, verify_audio_generation
from nbtools.models.musicgen.generation import generate
from nbtools.runtime.audio import get_audio_spec
from nbtools.runtime.engine import Engine

_FRAMES = 4


def verify_music(model: PreTrainedModel, bundle: Bundle) -> Verification:
    """Compare a generation of a few frames."""
    # The delay pattern starts each codebook a step later than the one before.
    return verify_audio_generation(model, bundle, _FRAMES + get_audio_spec(bundle).codebooks, _compare_music)


def _compare_music(model: PreTrainedModel, engine: Engine, configs: Configs, text: Arrays, case: Case) -> Verification:
    settings, notes = choose_settings(configs.generation)
    arguments = {name: torch.tensor(array) for name, array in text.items()} | settings
    arguments["max_new_tokens"] = case.size(NEW_TOKENS)
    expected, steps = record_own_generate(model, arguments)

    def generate_on_graphs() -> Any:
        return generate(engine, configs, None, arguments).audio

    def generate_in_pytorch(reference: PreTrainedModel) -> Arrays:
        with Follower(steps).following():
            return _read_audio(call_own_generate(reference, arguments))

    def compare_audio(actual: np.ndarray, output: Any) -> None:
        compare_output("audio", actual, _read_audio(output), model, generate_in_pytorch)

    error, tolerance = compare_searches(generate_on_graphs, expected, steps, compare_results=compare_audio)
    return Verification((Check(GENERATE, case, "logits", error, tolerance),), tuple(notes))


def _read_audio(output: Any) -> Arrays:
    return {"audio": np.asarray(output["sequences"] if isinstance(output, Mapping) else output)}
