"""Which generator a model needs."""

from __future__ import annotations

from collections.abc import Mapping

from nbtools.bundle.bundle import TextSpec
from nbtools.generation.configs import Configs
from nbtools.generation.generator import Generator
from nbtools.generation.seq2seq import Seq2SeqGenerator


def generator_for(spec: TextSpec, assets: Mapping[str, bytes]) -> Generator:
    configs = Configs(assets)
    if spec.source is None:
        return Generator(spec, configs)
    if configs.model.model_type == "whisper":
        from nbtools.models.whisper.generator import WhisperGenerator

        return WhisperGenerator(spec, spec.source, configs)
    return Seq2SeqGenerator(spec, spec.source, configs)
