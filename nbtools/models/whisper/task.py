"""Whisper's task: an encoder-decoder with its own `generate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.models.whisper.single_file import WhisperSingleFileHooks
from nbtools.tasks.seq2seq import Seq2SeqTask

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator


class WhisperTask(Seq2SeqTask):
    """Adds Whisper's prompt, language detection and timestamp handling to `generate` and to single files."""

    def create_generator(self, spec: TextSpec) -> Generator:
        preload("nbtools.models.whisper.generator")
        from nbtools.models.whisper.generator import WhisperGenerator

        return WhisperGenerator(spec, self.configs)

    def create_single_file_hooks(self, bundle: Bundle) -> WhisperSingleFileHooks:
        return WhisperSingleFileHooks(bundle)
