"""The last check of SpeechT5's and MusicGen's exports: `generate` on the graphs against the model's own `generate`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbtools.bundle.bundle import Bundle
from nbtools.conversion.plan import BATCH, SOURCE_LENGTH, Case
from nbtools.conversion.precision import is_in_doubt, measured_rounding
from nbtools.conversion.quiet import quiet
from nbtools.conversion.verification.checks import FOR_A_FEW_RUNS, Check, Verification
from nbtools.conversion.verification.generation import (
    GENERATE,
    NEW_TOKENS,
    CannotCompare,
    blame_own_generate,
    choose_settings,
    compare_searches,
    record_own_generate,
)
from nbtools.conversion.verification.lockstep import Divergence, Follower, call_own_generate, largest_error
from nbtools.data.cases import build_mask
from nbtools.data.metrics import compute_tolerance
from nbtools.generation.configs import Configs
from nbtools.models.musicgen import generation as music
from nbtools.models.speecht5 import generation as speech
from nbtools.models.speecht5.prenet import injected_mask
from nbtools.patching import apply_patches
from nbtools.runtime.engine import Engine
from nbtools.runtime.sound import POSITIONS, facts_of

_ROWS, _TEXT_LENGTH = 2, 5
# Each step of speech reads the one before, so rounding would pile up over many.
_SPEECH_STEPS = 4
_MUSIC_FRAMES = 4


@quiet("transformers")
def verify_sound_generation(model: Any, bundle: Bundle) -> Verification:
    engine, configs = Engine(bundle, FOR_A_FEW_RUNS), Configs(bundle.assets)
    spec, sound = facts_of(engine)
    vocab_size = (configs.model if sound.kind == "speech" else configs.model.text_encoder).vocab_size
    token_ids = np.random.default_rng(0).integers(0, vocab_size, (_ROWS, _TEXT_LENGTH))
    text = {"input_ids": token_ids, "attention_mask": build_mask(_ROWS, _TEXT_LENGTH, "right", shortest=2)}
    # MusicGen's last codebook starts so many steps late.
    steps = _SPEECH_STEPS if sound.kind == "speech" else _MUSIC_FRAMES + sound.codebooks
    steps = min(steps, spec.axes[POSITIONS].longest or steps)
    case = Case({BATCH: _ROWS, SOURCE_LENGTH: _TEXT_LENGTH, NEW_TOKENS: steps}, padded=True)
    compare = _compare_speech if sound.kind == "speech" else _compare_music
    try:
        return compare(model, engine, configs, text, case)
    except CannotCompare as reason:
        return Verification((), (str(reason),))
    except Divergence as divergence:
        raise blame_own_generate(model, f"at {case}, {divergence}") from None


def _compare_speech(
    model: Any, engine: Engine, configs: Configs, text: Mapping[str, np.ndarray], case: Case
) -> Verification:
    config, random, steps = configs.model, np.random.default_rng(0), case.size(NEW_TOKENS)
    inputs = {**text, "speaker_embeddings": random.standard_normal((_ROWS, config.speaker_embedding_dim), np.float32)}
    shape = config.speech_decoder_prenet_layers, config.max_speech_positions, config.speech_decoder_prenet_units
    dropout = random.binomial(1, facts_of(engine)[1].keep_rate, shape)
    # Half a step more, since the ratio is rounded down to whole steps.
    ratio = (steps + 0.5) * config.reduction_factor / _TEXT_LENGTH
    settings = {"minlenratio": ratio, "maxlenratio": ratio}

    def generate_in_pytorch(reference: Any) -> dict[str, np.ndarray]:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        tensors["speaker_embeddings"] = tensors["speaker_embeddings"].to(reference.dtype)
        vocoder = {"vocoder": reference.vocoder} if hasattr(reference, "vocoder") else None
        results = {}
        for name, more in {"spectrogram": {}, **({"audio": vocoder} if vocoder else {})}.items():
            with apply_patches([injected_mask(reference, torch.tensor(dropout))]):
                results[name] = np.asarray(record_own_generate(reference, {**tensors, **settings, **more})[0])
        return results

    expected = generate_in_pytorch(model)
    actual = speech.generate(engine, configs, None, {**inputs, **settings, "prenet_mask": dropout})
    checks = []
    for name, array in expected.items():
        error, tolerance = largest_error(getattr(actual, name), array), compute_tolerance(array)
        if is_in_doubt(error, tolerance):
            tolerance = max(tolerance, measured_rounding(model, generate_in_pytorch, expected).get(name, 0))
        if not error <= tolerance:
            raise Divergence(f"the {name} is off by {error:.2g}, with a tolerance of {tolerance:.2g}")
        checks.append(Check(GENERATE, case, name, error, tolerance))
    return Verification(tuple(checks), ())


def _compare_music(
    model: Any, engine: Engine, configs: Configs, text: Mapping[str, np.ndarray], case: Case
) -> Verification:
    settings, notes = choose_settings(configs.generation)
    given = {name: torch.tensor(array) for name, array in text.items()} | settings
    given["max_new_tokens"] = case.size(NEW_TOKENS)
    expected, steps = record_own_generate(model, given)

    def generate() -> Any:
        return music.generate(engine, configs, None, given).audio

    def generate_audio(reference: Any) -> dict[str, np.ndarray]:
        with Follower(steps).following():
            return {"audio": _audio_of(call_own_generate(reference, given))}

    def compare_audio(actual: np.ndarray, output: Any) -> None:
        audio = _audio_of(output)
        error, tolerance = largest_error(actual, audio), compute_tolerance(audio)
        if is_in_doubt(error, tolerance):
            tolerance = max(tolerance, measured_rounding(model, generate_audio, {"audio": audio}).get("audio", 0))
        if not error <= tolerance:
            raise Divergence(f"the audio is off by {error:.2g}, with a tolerance of {tolerance:.2g}")

    error, tolerance = compare_searches(generate, expected, steps, compare_results=compare_audio)
    return Verification((Check(GENERATE, case, "logits", error, tolerance),), tuple(notes))


def _audio_of(output: Any) -> np.ndarray:
    return np.asarray(output["sequences"] if isinstance(output, Mapping) else output)
