"""A `GenerationConfig` to JSON and back, with the meaning that it had. transformers' own round trip loses some."""

from __future__ import annotations

import copy
import json
import re
from typing import Any

import transformers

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
