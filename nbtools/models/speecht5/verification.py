"""Check an export of SpeechT5 against the model's own `generate`, under the same dropout mask."""

from __future__ import annotations

import numpy as np
import torch
from transformers import PreTrainedModel

from nbtools.bundle.bundle import Bundle
from nbtools.conversion.plan import Case
from nbtools.conversion.verification.checks import Check, Verification
from nbtools.conversion.verification.generation import GENERATE, NEW_TOKENS, record_own_generate
from nbtools.data.inputs import Arrays
from nbtools.generation.configs import Configs
from nbtools.models.common.audio_verification import compare_output, verify_audio_generation
from nbtools.models.speecht5.generation import generate
from nbtools.models.speecht5.prenet import patch_dropout
from nbtools.patching import apply_patches
from nbtools.runtime.audio import get_audio_spec
from nbtools.runtime.engine import Engine

# Each step reads the frame of the one before, so rounding errors would add up over many.
_STEPS = 4


def verify_speech(model: PreTrainedModel, bundle: Bundle) -> Verification:
    """Compare the spectrogram of a short generation, and its waveform if the model has a vocoder."""
    return verify_audio_generation(model, bundle, _STEPS, _compare_speech)


def _compare_speech(model: PreTrainedModel, engine: Engine, configs: Configs, text: Arrays, case: Case) -> Verification:
    config, rng = configs.model, np.random.default_rng(0)
    rows, text_length = text["input_ids"].shape
    inputs = {**text, "speaker_embeddings": rng.standard_normal((rows, config.speaker_embedding_dim), np.float32)}
    shape = config.speech_decoder_prenet_layers, config.max_speech_positions, config.speech_decoder_prenet_units
    dropout = rng.binomial(1, get_audio_spec(engine.bundle).keep_rate, shape)
    # Half a step more, since the ratio is rounded down to whole steps.
    ratio = (case.size(NEW_TOKENS) + 0.5) * config.reduction_factor / text_length
    settings = {"minlenratio": ratio, "maxlenratio": ratio}

    def generate_in_pytorch(reference: PreTrainedModel) -> Arrays:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        tensors["speaker_embeddings"] = tensors["speaker_embeddings"].to(reference.dtype)
        vocoder = {"vocoder": reference.vocoder} if hasattr(reference, "vocoder") else None
        results = {}
        for name, more in {"spectrogram": {}, **({"audio": vocoder} if vocoder else {})}.items():
            with apply_patches([patch_dropout(reference, torch.tensor(dropout))]):
                results[name] = np.asarray(record_own_generate(reference, {**tensors, **settings, **more})[0])
        return results

    expected = generate_in_pytorch(model)
    actual = generate(engine, configs, None, {**inputs, **settings, "prenet_mask": dropout})
    checks = (
        Check(GENERATE, case, name, *compare_output(name, getattr(actual, name), expected, model, generate_in_pytorch))
        for name in expected
    )
    return Verification(tuple(checks), ())
