"""SpeechT5's task."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.runtime.engine import Engine
from nbtools.tasks.task import Keywords
from nbtools.tasks.text_to_audio import TextToAudioTask

if TYPE_CHECKING:
    from nbtools.conversion.verification.checks import Verification
    from nbtools.generation.result import Generation


class SpeechT5Task(TextToAudioTask):
    def _generate_audio(self, engine: Engine, inputs: Any, keywords: Keywords) -> Generation:
        preload("nbtools.models.speecht5.generation")
        from nbtools.models.speecht5.generation import generate

        return generate(engine, self.configs, inputs, keywords)

    def _verify_generation(self, model: Any, bundle: Bundle) -> Verification:
        from nbtools.models.common.audio_verification import verify_sound_generation

        return verify_sound_generation(model, bundle)

    @property
    def speaker_embedding_size(self) -> int:
        return int(self.start.forward_spec.inputs["speaker_embeddings"].shape[1])
