"""A bundle's saved configs as transformers' objects."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from nbtools.base.errors import Error, explained
from nbtools.generation.saved_config import read_generation_config
from nbtools.generation.sentences import SENTENCE_CONFIG, SentenceProcessor

CUSTOM_PROCESSOR = "custom_processor.json"
"""The file that marks a processor whose class transformers does not have."""
_GENERATION = "generation_config.json"
_MODEL_FILES = {"config.json", _GENERATION, SENTENCE_CONFIG}
_PROCESSORS = ("Processor", "ProcessorWithLM", "FeatureExtractor", "Tokenizer", "TokenizerFast", "Backend")
_ADVICE = "Export or save the model again."


class LiveAssets(dict[str, bytes]):
    """With the processor itself, if that is custom code: the session that exported it may run it, and no other."""

    def __init__(self, files: Mapping[str, bytes], processor: Any) -> None:
        super().__init__(files)
        self.processor = processor


class Configs:
    """They come from the saved bytes also right after an export, so a session acts the same before and after a save."""

    def __init__(self, assets: Mapping[str, bytes], processor_class: str | None = None) -> None:
        self._assets = assets
        self._processor_class = processor_class or "AutoProcessor"

    @cached_property
    def generation(self) -> Any:
        with explained(f"{_GENERATION} cannot be read", _ADVICE):
            return read_generation_config(self._assets[_GENERATION])

    @cached_property
    def model(self) -> Any:
        with explained("config.json cannot be read", _ADVICE):
            fields = json.loads(self._assets["config.json"], object_hook=_without_kernels)
            return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)

    @cached_property
    def processor(self) -> Any:
        processor = self._load_processor()
        if processor is None or SENTENCE_CONFIG not in self._assets:
            return processor
        with explained(f"{SENTENCE_CONFIG} cannot be read", _ADVICE):
            return SentenceProcessor(processor, json.loads(self._assets[SENTENCE_CONFIG]))

    def _load_processor(self) -> Any:
        if isinstance(self._assets, LiveAssets):
            return self._assets.processor
        # Under the nearest class of transformers, a custom processor would give other tokens in silence.
        if CUSTOM_PROCESSOR in self._assets or not self._assets.keys() - _MODEL_FILES:
            return None
        with TemporaryDirectory() as folder, explained("The saved processor cannot be loaded", _ADVICE):
            for name, content in self._assets.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
                if name.endswith("config.json") and "audio_tokenizer_name_or_path" in str(json.loads(content)):
                    raise Error(f"{name} asks for another model to be downloaded. Load that processor yourself.")
            if not self._processor_class.removesuffix("Pil").endswith(_PROCESSORS):
                raise Error(f"{self._processor_class} is no processor. {_ADVICE}")
            return getattr(transformers, self._processor_class).from_pretrained(folder, trust_remote_code=False)

    @cached_property
    def labels(self) -> dict[int, str]:
        with explained("config.json cannot be read", _ADVICE):
            names = json.loads(self._assets.get("config.json", b"{}")).get("id2label") or {}
            return {int(index): str(name) for index, name in names.items()}

    @property
    def tokenizer(self) -> Any:
        found = getattr(self.processor, "tokenizer", self.processor)
        return found if hasattr(found, "decode") else None


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """`attn_implementation` may name a repository on the hub, whose code transformers would fetch and import."""
    return {name: value for name, value in fields.items() if not name.endswith("_implementation")}
