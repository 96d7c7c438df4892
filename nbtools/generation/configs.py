"""A bundle's saved configs and processor, loaded as transformers' objects.

The generation config has its own writer and reader here, since transformers' JSON round trip changes some settings.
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
from nbtools.base.harmless_warnings import hide_harmless_warnings
from nbtools.bundle.storage.assets import CUSTOM_PROCESSOR
from nbtools.data.sentence_processor import SENTENCE_CONFIG, SentenceProcessor

_GENERATION = "generation_config.json"
_MODEL_FILES = {"config.json", _GENERATION, SENTENCE_CONFIG}
_PROCESSOR_SUFFIXES = ("Processor", "ProcessorWithLM", "FeatureExtractor", "Tokenizer", "TokenizerFast", "Backend")
_ADVICE = "Export or save the model again."
_NUMBER = re.compile(r"(?<![\w.])\d+")


def write_generation_config(config: transformers.GenerationConfig) -> bytes:
    """Serialize `config` as JSON that transformers reads too.

    It is not validated, since `save_pretrained` refuses settings about which `generate` only warns.
    """
    plain = copy.copy(config)
    # These tune how PyTorch runs, and transformers cannot read them back.
    vars(plain).update(_to_plain(vars(config)), compile_config=None, continuous_batching_config=None)
    if isinstance(config.sequence_bias, dict):
        # JSON would turn each tuple of ids into a string.
        plain.sequence_bias = _to_plain(list(config.sequence_bias.items()))
    return str(plain.to_json_string()).encode()


def read_generation_config(content: bytes) -> transformers.GenerationConfig:
    """Parse a `generation_config.json` that nbtools or transformers wrote, keeping the model's own fields."""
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


class LiveAssets(dict[str, bytes]):
    """Saved files, together with a processor that is custom code. Only the session that exported it may run it."""

    def __init__(self, files: Mapping[str, bytes], processor: Any) -> None:
        super().__init__(files)
        self.processor = processor


class Configs:
    """The model's config, generation config and processor, each loaded from the bundle's assets on first use.

    They come from the saved bytes even right after an export, so a session acts the same before and after a save.
    """

    def __init__(self, assets: Mapping[str, bytes], processor_class: str | None = None) -> None:
        self._assets = assets
        # AutoProcessor goes by the model type, and would look for files that a tokenizer saved alone does not have.
        # If a config names a custom processor, only AutoProcessor refuses it, where the other would load a stand-in.
        is_tokenizer = not any(
            name.endswith("processor_config.json") or (name.endswith("config.json") and b'"AutoProcessor"' in content)
            for name, content in assets.items()
        )
        self._processor_class = processor_class or ("AutoTokenizer" if is_tokenizer else "AutoProcessor")

    @cached_property
    def generation(self) -> transformers.GenerationConfig:
        with explain_errors(f"{_GENERATION} cannot be read", _ADVICE):
            return read_generation_config(self._assets[_GENERATION])

    @cached_property
    def model(self) -> transformers.PreTrainedConfig:
        # transformers has said this when it loaded the checkpoint.
        with hide_harmless_warnings("within the vocabulary"), explain_errors("config.json cannot be read", _ADVICE):
            fields = json.loads(self._assets["config.json"], object_hook=_drop_kernel_fields)
            return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)

    @cached_property
    def processor(self) -> Any:
        """The tokenizer, feature extractor or processor, or `None` if the bundle has none that can be loaded."""
        processor = self._load_processor()
        if processor is None or SENTENCE_CONFIG not in self._assets:
            return processor
        with explain_errors(f"{SENTENCE_CONFIG} cannot be read", _ADVICE):
            return SentenceProcessor(processor, json.loads(self._assets[SENTENCE_CONFIG]))

    @hide_harmless_warnings()
    def _load_processor(self) -> Any:
        if isinstance(self._assets, LiveAssets):
            return self._assets.processor
        # Loaded as the nearest class of transformers, a custom processor would silently give other tokens.
        if CUSTOM_PROCESSOR in self._assets or not self._assets.keys() - _MODEL_FILES:
            return None
        with TemporaryDirectory() as folder, explain_errors("The saved processor cannot be loaded", _ADVICE):
            for name, content in self._assets.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
                if name.endswith("config.json") and "audio_tokenizer_name_or_path" in str(json.loads(content)):
                    raise Error(f"{name} asks for another model to be downloaded. Load that processor yourself.")
            if not self._processor_class.removesuffix("Pil").endswith(_PROCESSOR_SUFFIXES):
                raise Error(f"{self._processor_class} is no processor. {_ADVICE}")
            return getattr(transformers, self._processor_class).from_pretrained(folder, trust_remote_code=False)

    @cached_property
    def labels(self) -> dict[int, str]:
        """A classifier's `id2label`."""
        with explain_errors("config.json cannot be read", _ADVICE):
            names = json.loads(self._assets.get("config.json", b"{}")).get("id2label") or {}
            return {int(index): str(name) for index, name in names.items()}

    @property
    def tokenizer(self) -> Any:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        return tokenizer if hasattr(tokenizer, "decode") else None

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """The id of each of the tokenizer's tokens. It needs a tokenizer."""
        return dict(self.tokenizer.get_vocab())


def _drop_kernel_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop fields such as `attn_implementation`, which may name a hub repository that transformers would import."""
    return {name: value for name, value in fields.items() if not name.endswith("_implementation")}
