"""A causal language model: a decoder that continues a prompt."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.imports import preload
from nbtools.bundle.specs import TextSpec
from nbtools.tasks.task import InputKind
from nbtools.tasks.text_generation import TextGenerationTask

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator


class CausalLMTask(TextGenerationTask):
    """A decoder-only language model."""

    @property
    def input_kind(self) -> InputKind:
        return "text"

    def create_generator(self, spec: TextSpec) -> Generator:
        preload("nbtools.generation.generator")
        from nbtools.generation.generator import Generator

        return Generator(spec, self.configs)
