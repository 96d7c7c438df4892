"""Call a PyTorch model's own `generate`, and leave the model and the RNG as they were."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from nbtools.conversion.quiet import quiet
from nbtools.patching import applied
from nbtools.patching.inference import inference_mode


def call_own_generate(model: Any, arguments: Mapping[str, Any]) -> Any:
    with applied(inference_mode(model)), _restoring_attributes(model), seeded_and_quiet(), torch.no_grad():
        return model.generate(**arguments)


@contextmanager
def seeded_and_quiet() -> Iterator[None]:
    """Sample alike on both sides, and hide what transformers says about settings that the user did not choose."""
    with torch.random.fork_rng(devices=[]), quiet("transformers"), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def _restoring_attributes(model: Any) -> Iterator[None]:
    """`generate` may leave a cache or position offsets on a module, and Whisper's edits its generation config."""
    found = [(held, dict(held)) for module in model.modules() for held in (vars(module), module._buffers)]
    try:
        for module in model.modules():
            if "generation_config" in vars(module):
                module.generation_config = copy.deepcopy(module.generation_config)
        yield
    finally:
        for held, contents in found:
            for name in held.keys() - contents.keys():
                del held[name]
            held.update(contents)
