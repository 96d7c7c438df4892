"""SpeechT5's task, through which the rest of nbtools reaches this folder. Importing it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.models.speecht5.forward import run_decoder_and_postnet
from nbtools.runtime.audio import run_audio_pass
from nbtools.runtime.engine import Engine
from nbtools.tasks.task import Keywords
from nbtools.tasks.text_to_audio import TextToAudioTask

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from nbtools.conversion.verification.checks import Verification
    from nbtools.generation.result import Generation


class SpeechT5Task(TextToAudioTask):
    """Runs, generates with and verifies SpeechT5."""

    def _run_graphs(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        return run_audio_pass(engine, inputs, ["decoder_input_values", "speaker_embeddings"], run_decoder_and_postnet)

    def _generate_audio(self, engine: Engine, inputs: Any, keywords: Keywords) -> Generation:
        preload("nbtools.models.speecht5.generation")
        from nbtools.models.speecht5.generation import generate

        return generate(engine, self.configs, inputs, keywords)

    def verify_generation(self, model: PreTrainedModel, bundle: Bundle) -> Verification:
        from nbtools.models.speecht5.verification import verify_speech

        return verify_speech(model, bundle)

    @property
    def speaker_embedding_size(self) -> int:
        return int(self.start.forward_spec.inputs["speaker_embeddings"].shape[1])
