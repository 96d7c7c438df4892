"""A `GenerationConfig` to JSON and back, with the meaning that it had. transformers' own round trip loses some.

A bundle's saved configs as transformers' objects.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from nbtools.base.errors import Error, explain_errors
from nbtools.data.sentence_processor import SENTENCE_CONFIG, SentenceProcessor

_NUMBER = re.compile(r"(?<![\w.])\d+")


def write_generation_config(config: transformers.GenerationConfig) -> bytes:
    """JSON that transformers reads too. It is not validated, since `generate` only warns where saving would refuse."""
    plain = copy.copy(config)
    # These tune how PyTorch runs, and transformers cannot read them back.
    vars(plain).update(_to_plain(vars(config)), compile_config=None, continuous_batching_config=None)
    if isinstance(config.sequence_bias, dict):
        # JSON would turn each tuple of ids into a string.
        plain.sequence_bias = _to_plain(list(config.sequence_bias.items()))
    return str(plain.to_json_string()).encode()


def read_generation_config(content: bytes) -> transformers.GenerationConfig:
    fields = json.loads(content)
    # The first two are copied from the model's config, change no token, and ask for what the export left out.
    for name in ("output_attentions", "output_hidden_states", "compile_config", "continuous_batching_config"):
        fields.pop(name, None)
    if isinstance(bias := fields.get("sequence_bias"), dict):
        # As `save_pretrained` writes a dict, with keys such as "(5, 7)".
        fields["sequence_bias"] = [[list(map(int, _NUMBER.findall(ids))), value] for ids, value in bias.items()]
    config = transformers.GenerationConfig(watermarking_config=fields.pop("watermarking_config", None))
    # The constructor would drop a model's own fields, and refuse settings that a call can still complete.
    vars(config).update({name: value for name, value in fields.items() if not hasattr(type(config), name)})
    return config


def _to_plain(value: Any) -> Any:
    """Turn tensors, arrays and NumPy's numbers into lists and Python's numbers."""
    if isinstance(value, dict):
        return {key: _to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [_to_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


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
        with explain_errors(f"{_GENERATION} cannot be read", _ADVICE):
            return read_generation_config(self._assets[_GENERATION])

    @cached_property
    def model(self) -> Any:
        with explain_errors("config.json cannot be read", _ADVICE):
            fields = json.loads(self._assets["config.json"], object_hook=_without_kernels)
            return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)

    @cached_property
    def processor(self) -> Any:
        processor = self._load_processor()
        if processor is None or SENTENCE_CONFIG not in self._assets:
            return processor
        with explain_errors(f"{SENTENCE_CONFIG} cannot be read", _ADVICE):
            return SentenceProcessor(processor, json.loads(self._assets[SENTENCE_CONFIG]))

    def _load_processor(self) -> Any:
        if isinstance(self._assets, LiveAssets):
            return self._assets.processor
        # Under the nearest class of transformers, a custom processor would give other tokens in silence.
        if CUSTOM_PROCESSOR in self._assets or not self._assets.keys() - _MODEL_FILES:
            return None
        with TemporaryDirectory() as folder, explain_errors("The saved processor cannot be loaded", _ADVICE):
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
        with explain_errors("config.json cannot be read", _ADVICE):
            names = json.loads(self._assets.get("config.json", b"{}")).get("id2label") or {}
            return {int(index): str(name) for index, name in names.items()}

    @property
    def tokenizer(self) -> Any:
        found = getattr(self.processor, "tokenizer", self.processor)
        return found if hasattr(found, "decode") else None


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """`attn_implementation` may name a repository on the hub, whose code transformers would fetch and import."""
    return {name: value for name, value in fields.items() if not name.endswith("_implementation")}
