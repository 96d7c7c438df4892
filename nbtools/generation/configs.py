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

_GENERATION = "generation_config.json"
_MODEL_FILES = {"config.json", _GENERATION}
_PROCESSORS = ("Processor", "ProcessorWithLM", "FeatureExtractor", "Tokenizer", "TokenizerFast", "Backend")
_ADVICE = "Export or save the model again."


class Configs:
    """They come from the saved bytes also right after an export, so a session acts the same before and after a save."""

    def __init__(self, assets: Mapping[str, bytes], processor_class: str | None = None) -> None:
        self._assets = assets
        self._processor_class = processor_class or "AutoProcessor"

    @cached_property
    def generation(self) -> Any:
        with explained(f"{_GENERATION} cannot be read", _ADVICE):
            fields = json.loads(self._assets[_GENERATION])
            # These are copied from the model's config, change no token, and ask for what the export left out.
            kept = {name: fields[name] for name in fields.keys() - {"output_attentions", "output_hidden_states"}}
            return transformers.GenerationConfig.from_dict(kept)

    @cached_property
    def model(self) -> Any:
        with explained("config.json cannot be read", _ADVICE):
            fields = json.loads(self._assets["config.json"], object_hook=_without_kernels)
            return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)

    @cached_property
    def processor(self) -> Any:
        if not self._assets.keys() - _MODEL_FILES:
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
