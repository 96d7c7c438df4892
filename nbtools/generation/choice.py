"""Which generator a model needs."""

from __future__ import annotations

from collections.abc import Mapping

from nbtools.bundle.bundle import TextFacts
from nbtools.generation.configs import Configs
from nbtools.generation.generator import Generator
from nbtools.generation.seq2seq import Seq2SeqGenerator


def generator_for(facts: TextFacts, assets: Mapping[str, bytes]) -> Generator:
    configs = Configs(assets)
    if facts.source is None:
        return Generator(facts, configs)
    if configs.model.model_type == "whisper":
        from nbtools.generation.whisper import WhisperGenerator

        return WhisperGenerator(facts, facts.source, configs)
    return Seq2SeqGenerator(facts, facts.source, configs)
