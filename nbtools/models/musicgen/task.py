"""MusicGen's task, through which the rest of nbtools reaches this folder. Importing it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.models.musicgen.forward import run_decoder
from nbtools.runtime.audio import run_audio_pass
from nbtools.runtime.engine import Engine
from nbtools.tasks.task import Keywords
from nbtools.tasks.text_to_audio import TextToAudioTask

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from nbtools.conversion.verification.checks import Verification
    from nbtools.generation.result import Generation


class MusicGenTask(TextToAudioTask):
    """Runs, generates with and verifies MusicGen."""

    def _run_graphs(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        return run_audio_pass(engine, inputs, ["decoder_input_ids"], run_decoder)

    def _generate_audio(self, engine: Engine, inputs: Any, keywords: Keywords) -> Generation:
        preload("nbtools.models.musicgen.generation")
        from nbtools.models.musicgen.generation import generate

        return generate(engine, self.configs, inputs, keywords)

    def verify_generation(self, model: PreTrainedModel, bundle: Bundle) -> Verification:
        from nbtools.models.musicgen.verification import verify_music

        return verify_music(model, bundle)
