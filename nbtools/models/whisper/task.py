"""Whisper's task: an encoder-decoder with its own `generate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.imports import preload
from nbtools.bundle.specs import TextSpec
from nbtools.tasks.seq2seq import Seq2SeqTask

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator


class WhisperTask(Seq2SeqTask):
    def create_generator(self, spec: TextSpec) -> Generator:
        preload("nbtools.models.whisper.generator")
        from nbtools.models.whisper.generator import WhisperGenerator

        return WhisperGenerator(spec, self.configs)
