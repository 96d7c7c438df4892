"""The families of models, by name. Each is imported only when it is needed, since that imports torch."""

from __future__ import annotations

import importlib
import pkgutil
from functools import partial
from typing import TYPE_CHECKING, Any

from nbtools.base.errors import explain_errors, unknown_name_error
from nbtools.base.harmless_warnings import hide_harmless_warnings
from nbtools.base.imports import preload
from nbtools.base.registry import Registry
from nbtools.bundle.bundle import Bundle
from nbtools.tasks import find_task_type
from nbtools.tasks.task import Task

if TYPE_CHECKING:
    from nbtools.conversion.family import Family

FAMILY_MODULES = (
    "sentence_embedding.family",
    "wavlm",
    "wav2vec2",
    "clip",
    "sam",
    "mgp_str",
    "vitpose",
    "speecht5.family",
    "musicgen.family",
    "qwen2_audio",
    "multimodal.family",
    "opt",
    "mistral",
    "falcon",
    "minimax",
    "recurrent_gemma",
    "xlstm",
    "zamba",
    "decoder",
    "t5",
    "fsmt",
    "seq2seq",
    "whisper.family",
    "vision_to_text",
    "general.family",
)
"""The modules that define a `FAMILY`, in the order in which they may claim a model: the specific before the general."""

MODEL_TASKS = {
    "whisper": "whisper.task:WhisperTask",
    "speecht5": "speecht5.task:SpeechT5Task",
    "musicgen": "musicgen.task:MusicGenTask",
}
"""The families that have their own subclass of a task. Its module must not import torch."""

_FAMILIES: Registry[Family] = Registry("family")


def load_families() -> Registry[Family]:
    """Import every family, once, and return them by name."""
    if not _FAMILIES:
        families = []
        for name in FAMILY_MODULES:
            preload(module := f"nbtools.models.{name}")
            families.append(importlib.import_module(module).FAMILY)
        _FAMILIES.update({family.name: family for family in families})
    return _FAMILIES


def get_loaded_families() -> Registry[Family]:
    """Return the families without importing any: none until `load_families` has been called."""
    return _FAMILIES


def create_task(bundle: Bundle) -> Task:
    """Create the task that runs a bundle: its family's own subclass if there is one, or else that of its kind."""
    own = MODEL_TASKS.get(str(bundle.origin.family))
    task_type = find_task_type(bundle)
    if own and issubclass(subclass := pkgutil.resolve_name(f"nbtools.models.{own}"), task_type):
        task_type = subclass
    return task_type(bundle, load_families)


def tiny(name: str, **settings: Any) -> Any:
    """Build a tiny transformers model with random weights. It needs no network, and is the same on every call.

    Args:
        name: transformers' `model_type`, such as `"gpt2"`, `"llama"`, `"t5"` or `"bert"`. It may be any causal,
            seq2seq, masked, image-text or image-classification model.
        **settings: Overrides for its config, as in `nb.tiny("falcon", alibi=True)`.

    Returns:
        The PyTorch model. It carries a processor, so its export takes text, audio or images.
    """
    own = {model_type: build for family in load_families().values() for model_type, build in family.tiny.items()}
    from nbtools.models.common.shrunk_models import build_shrunk_model, list_model_types

    builders = {model_type: partial(build_shrunk_model, model_type, None) for model_type in list_model_types()} | own
    if not isinstance(name, str) or name not in builders:
        raise unknown_name_error("tiny model", name, builders)
    advice = "Check them against its config class."
    with hide_harmless_warnings(), explain_errors(f"A tiny {name} cannot be built with {settings}", advice):
        return builders[name](**settings)
